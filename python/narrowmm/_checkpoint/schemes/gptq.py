"""GPTQ's INT4: codes [K / 8, N], zero points [groups, N / 8] and scales [groups, N]."""

from collections.abc import Callable

import torch
from torch import Tensor

from narrowmm._checkpoint.schemes.int4 import PER_WORD, Int4
from narrowmm._checkpoint.settings import Section
from narrowmm._checkpoint.stored import FLOATS, SCALES, Declared, Module, divided


class Gptq(Int4):
    CODES = ("qweight",)
    ENDINGS = ("qzeros", "g_idx")

    @staticmethod
    def recognises(module: Module) -> bool:
        is_packed = module.dtype("qweight") == torch.int32 and len(module.shape) == 2
        return module.declared.method == "gptq" and is_packed and module.dtype(*SCALES) in FLOATS

    def take_codes(self) -> None:
        self.data, self.zero_points = self.module.need("qweight"), self.module.need("qzeros")
        rows, columns = self.shape
        self.check_shape(self.data, self.files.view(self.data), columns // PER_WORD, rows)

    def scales_view(self) -> Tensor:
        return super().scales_view().transpose(0, -1)

    def zeros_view(self) -> Tensor:
        return super().zeros_view().transpose(0, -1)

    def read_codes(self, expert: int | None, rows: range, columns: range) -> Tensor:
        words = divided(columns, PER_WORD)
        codes = self.copy(self.files.view(self.data).T, expert, rows, words)
        return codes.flatten().view(torch.uint8).view(len(rows), -1)

    def read_zero_points(self, expert: int | None, rows: range, groups: range) -> Tensor | None:
        # The first format stores each zero point less one. GPTQModel subtracts from whole words, so
        # that a zero borrows from its neighbour.
        details = self.module.declared.details
        words = self.zeros_view() + (0x11111111 if details["less_one"] == "word" else 0)
        zeros = self.unpack(words, expert, rows, groups)
        if details["less_one"] == "each":
            zeros = (zeros + 1) & 15
        if not details["is_symmetric"]:
            return zeros
        if not zeros.is_meta and (zeros != 8).any():
            self.refuse(str(self.zero_points), 'is not 8 throughout, but "sym" is true')
        return None


def _declare(config: Section) -> Callable[[str], Declared]:
    config.choice("bits", 4)
    config.choice("is_marlin_format", None, False)
    formats = {
        config.choice(key, None, "gptq", "gptq_v2") for key in ("format", "checkpoint_format")
    }
    if {"gptq", "gptq_v2"} <= formats:
        config.refuse("format", "but checkpoint_format says otherwise")
    meta = config.section("meta")  # where GPTQModel keeps what only quantising needs
    is_static = any(each.get("static_groups", bool) for each in (config, meta))
    has_fixed_groups = is_static or config.values.get("group_size") == -1
    if config.get("desc_act", bool) and not has_fixed_groups:
        config.refuse("desc_act", "so groups are reordered, which is not supported")
    is_gptqmodel = "gptqmodel" in str(meta.values.get("quantizer"))
    # With `dynamic`, modules have settings of their own, which their tensors show.
    is_uniform = not config.values.get("dynamic")
    details = {
        "group_size": config.get("group_size", int) if is_uniform else None,
        "is_symmetric": is_uniform and config.get("sym", bool, False),
        "less_one": None if "gptq_v2" in formats else "word" if is_gptqmodel else "each",
    }
    return lambda stem: Declared("gptq", details=details)


SCHEME = Gptq
METHODS = {"gptq": _declare}
