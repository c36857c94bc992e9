"""Gives every tensor of a checkpoint to transformers or to narrowmm, or refuses it by name."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

from narrowmm._checkpoint.block import Block
from narrowmm._checkpoint.families.table import FAMILIES
from narrowmm._checkpoint.reader import Reader
from narrowmm._checkpoint.settings import Settings
from narrowmm._checkpoint.writing.writer import NOTES, expert_stems
from narrowmm.transformers._formula import is_same_function
from narrowmm.transformers._options import layer_number, naming
from narrowmm.transformers._probe import is_plain_linear, probe_experts
from narrowmm.transformers._skeleton import Skeleton
from narrowmm.transformers._swap import ROUTER, find_experts
from narrowmm.transformers._weights import first_projection, is_transposed

_ROUTING_BIAS = re.compile(r"(correction|expert|router)_bias$")


class StoredModel:
    """Which stored tensors become which modules. Making one reads no weights."""

    def __init__(self, reader: Reader) -> None:
        self.reader, files = reader, reader.files
        if files.json("adapter_config.json", required=False):
            files.refuse_adapter("belongs to this model")
        self.notes = Settings(f"{files.source}/{NOTES}", files.json(NOTES, required=False))
        self.skeleton = skeleton = Skeleton(reader)
        self.experts: dict[str, Block] = {}  # by the module's name, as are the linear layers
        self.linears: dict[str, str] = {}
        self.saved_experts: dict[str, list[dict[str, str]]] = {}  # each expert's stems, by role
        self.tensors: dict[str, Iterable[str]] = {}  # what is stored for each of those modules
        self._expanded: list[str] = []  # quantised, but no plain linear layer in the model
        # What save_pretrained wrote needs no family: its formula is that of its transformers class.
        is_ours = self.notes.get("saved_by_transformers", bool)
        needs_family = not is_ours or reader.settings.values["model_type"] in FAMILIES
        with naming(reader.function):
            for key in find_experts(skeleton.model):
                (self._add_experts if needs_family else self._add_saved_experts)(key)
        taken = {name for names in self.tensors.values() for name in names}
        for stem, names in reader.quantized_modules().items():
            if taken.isdisjoint(names) and not skeleton.is_spare(stem + ".weight"):
                self._add_quantized(stem, names)
                taken.update(names)
        self._plain = [n for n in files.names if n not in taken and not skeleton.is_spare(n)]
        for name in self._plain:
            self._check_plain(name)
        self._refuse(
            "are not in the index", [n for n in files.unlisted if not skeleton.is_spare(n)]
        )

    def with_placeholders(self, dtype: torch.dtype, **options: Any) -> Any:
        """The model on the CPU, mapped from its files, with one value for each weight of ours."""
        skeleton, files = self.skeleton, self.reader.files
        state = {skeleton.given_name(name): files.view(name) for name in self._plain}
        for stem in self._expanded:
            values = self.reader.linear(stem, self._shape(stem))["weight"].dequantize()
            state[skeleton.given_name(stem + ".weight")] = values.to("cpu", dtype)
        for key in self.tensors:
            for name, parameter in skeleton.model.get_submodule(key).named_parameters(
                recurse=False
            ):
                if name != "bias":
                    zero = torch.zeros((), dtype=dtype, device="cpu")
                    state[f"{key}.{name}"] = zero.expand(parameter.shape)
        with torch.device("cpu"):
            model, report = skeleton.model_class.from_pretrained(
                None,
                config=skeleton.config,
                state_dict=state,
                dtype=dtype,
                output_loading_info=True,
                use_kernels=False,  # they would be chosen for the CPU
                **options,
            )
        self._refuse("are missing", report["missing_keys"])
        self._refuse(f"have no place in a {type(model).__name__}", report["unexpected_keys"])
        # It keeps only those that it used, which leaves out the experts'.
        model._weight_conversions = None
        if model.config.model_type == "deepseek_v4":
            _narrow_norms(model, dtype)
        self._keep_routers_exact(model)
        return model

    def _add_experts(self, key: str) -> None:
        module, number = self.skeleton.model.get_submodule(key), layer_number(key)
        if number is None or number in map(layer_number, self.experts):
            raise ValueError(f"{key} is not the one experts module of a decoder layer")
        block = self.reader.block(number)
        stored, formula = block.model, probe_experts(module)
        down = module.down_proj.mT if is_transposed(module) else module.down_proj
        sizes = (stored.experts, stored.latent or stored.hidden, stored.intermediate)
        has_biases = getattr(module, first_projection(module) + "_bias", None) is not None
        same = down.shape == sizes and has_biases == stored.has_biases
        if not same or not is_same_function(formula.activation, stored.activation):
            raise ValueError(
                f"{self.reader.settings.where} describes experts of {list(sizes)} with "
                f"{stored.activation}, but transformers makes {key} of {list(down.shape)} with "
                f"{formula.activation}. MoE.from_checkpoint follows the config."
            )
        self.experts[key], self.tensors[key] = block, block.expert_tensors

    def _add_saved_experts(self, key: str) -> None:
        """Those in 16 bits are left to transformers, and converted afterwards."""
        model, schemes = self.skeleton.model, self.reader.schemes
        down = model.get_submodule(key).down_proj
        stored = next(iter(revert_weight_conversion(model, {key + ".down_proj": down})))
        experts = [expert_stems(stored, index) for index in range(len(down))]
        if schemes.is_quantized_matrix(experts[0]["down"]):
            stems = [stem for expert in experts for stem in expert.values()]
            names = [name for stem in stems for name in schemes.tensors(stem).values()]
            self.saved_experts[key] = experts
            self.tensors[key] = [*names, *(stem + ".bias" for stem in stems)]

    def _add_quantized(self, stem: str, names: Iterable[str]) -> None:
        key = (self.skeleton.key(stem + ".weight") or "").removesuffix(".weight")
        module = self.skeleton.model.get_submodule(key)
        if isinstance(module, nn.Linear) and is_plain_linear(module):
            self.linears[key], self.tensors[key] = stem, names
        else:
            self._expanded.append(stem)

    def _shape(self, stem: str) -> tuple[int, ...]:
        if key := self.skeleton.key(stem + ".weight"):
            return tuple(self.skeleton.tensors[key].shape)
        # transformers joins it with others, so only the codes tell its size.
        names = self.reader.schemes.tensors(stem).values()
        codes = max(map(self.reader.files.view, names), key=lambda tensor: tensor.nbytes)
        return len(codes), codes[0].nbytes * (1 if codes.is_floating_point() else 2)

    def _check_plain(self, name: str) -> None:
        """transformers would cast codes as if they were values, and allocate any shape."""
        files, key = self.reader.files, self.skeleton.key(name)
        stored = files.view(name)
        expected = stored if key is None else self.skeleton.tensors[key]
        is_code = not stored.is_floating_point() or stored.itemsize == 1
        if stored.shape != expected.shape or (is_code and expected.is_floating_point()):
            raise ValueError(
                f"{files.describe(name)} is {stored.dtype} {list(stored.shape)}, expected "
                f"unquantised {list(expected.shape)} from config.json"
            )

    def _refuse(self, why: str, names: Iterable[str]) -> None:
        if names := sorted(names):
            count, some = len(names), ", ".join(names[:5])
            raise ValueError(f"{self.reader.files.source}: {count} tensors {why}: {some}")

    def _keep_routers_exact(self, model: Any) -> None:
        """transformers rounds most FP32 routers and routing biases, which changes the routes."""
        blocks = tuple(key.rpartition(".")[0] + "." for key in self.experts)
        for name in self._plain:
            key, stored = self.skeleton.key(name), self.reader.files.view(name)
            if key is None or stored.dtype != torch.float32 or not key.startswith(blocks):
                continue
            is_router = ROUTER.search(key) and "shared_expert" not in key
            if not (is_router or _ROUTING_BIAS.search(key)):
                continue
            tensor = model.get_parameter_or_buffer(key)
            was_rounded, tensor.data = tensor.dtype != torch.float32, stored.clone()
            if was_rounded and key.endswith((".weight", ".bias")):
                owner = model.get_submodule(key.rpartition(".")[0])
                owner.float().register_forward_pre_hook(widen_inputs)


def _narrow_norms(model: Any, dtype: torch.dtype) -> None:
    """transformers widens DeepSeek-V4's to FP32, whose outputs its 16-bit layers then refuse."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.to(dtype)


def widen_inputs(router: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """The hook of a router that is wider than its model."""
    dtype = router.weight.dtype
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.is_floating_point() else x for x in inputs
    )
