"""What the engines' plug-ins share, with no engine."""

import subprocess
import sys
import threading

import pytest
import torch
from stored_experts import EXPERTS, TOP_K, Checkpoint, assert_right, inputs, renormalized

from narrowmm import Activation, MoE
from narrowmm._serving import schemes, storage
from narrowmm._serving.experts import Experts

SCHEMES = {
    "bf16": schemes.plain(),
    "fp8_block": schemes.fp8_by_block("weight_scale_inv", (128, 128)),
    "mxfp4": schemes.mxfp4(),
    "compressed_nvfp4": schemes.compressed_nvfp4(),
    "compressed_int4_zeros": schemes.compressed_int4(128, symmetric=False),
    "gptq": schemes.symmetric_gptq(128),
    "awq": schemes.awq(64),
}


def replace(layer, name, values):
    layer.get_parameter(name).data = values


def load(checkpoint):
    """Joins the checkpoint's tensors into parameters, as an engine's loaders do."""
    layer, scheme = torch.nn.Module(), SCHEMES[checkpoint.scheme]
    rows = -1 if checkpoint.scheme in ("gptq", "awq") else 0
    for stem, projections in (("w13_", ("gate", "up")), ("w2_", ("down",))):
        for name in scheme.names:
            joined = [
                torch.cat(
                    [checkpoint.tensors[f"{e}.{each}_proj.{name}"] for each in projections], rows
                )
                for e in range(EXPERTS)
            ]
            layer.register_parameter(stem + name, torch.nn.Parameter(torch.stack(joined), False))
    where = storage.Storage(scheme, gated=True, interleaved=False, biases=(None, None))
    experts = Experts(where, Activation("swiglu"), torch.bfloat16, TOP_K, max_tokens=16)
    experts.try_out(storage.parameters_of(layer))
    experts.load(layer, None, replace)
    return layer, experts.on(layer, None)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_experts_are_read_from_the_parameters_and_move_with_their_rows(scheme):
    checkpoint, order = Checkpoint(scheme), torch.arange(EXPERTS).roll(3)
    layer, moe = load(checkpoint)
    for parameter in layer.parameters():
        parameter.data.copy_(parameter.data[order])
    x, logits = inputs()
    ids, weights = renormalized(logits[:, order])
    assert_right(moe(x, ids=ids, weights=weights), checkpoint)


def test_a_wrong_result_stops_the_loading(monkeypatch):
    stock = storage.pack
    monkeypatch.setattr(storage, "pack", lambda w, out: stock(w[[1, 0, 2, 3, 4, 5, 6, 7]], out=out))
    with pytest.raises(RuntimeError, match="differs from plain PyTorch"):
        load(Checkpoint("mxfp4"))


def test_loading_leaves_the_compiling_to_the_first_call_which_reports_its_fault(monkeypatch):
    loaded = threading.Event()

    def warmup(moe, most, **how):
        assert loaded.wait(10)
        raise OSError("no compiler")

    stock = Experts.load
    monkeypatch.setattr(Experts, "load", lambda *given: stock(*given) or loaded.set())
    monkeypatch.setattr(MoE, "warmup", warmup)
    with pytest.raises(OSError, match="no compiler"):
        load(Checkpoint("bf16"))


def test_the_entry_points_import_nothing_heavy():
    check = "import sys, narrowmm_plugins; sys.exit(bool({'torch', 'narrowmm'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
