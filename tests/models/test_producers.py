"""Files that each scheme's own producer wrote, against what that producer makes of them."""

import os
from pathlib import Path

import pytest
import torch
from produce import CASES
from safetensors.torch import load_file

import narrowmm as nm
from checks import LAYER_BOUND, assert_rows_close, row_errors
from producers import compressed_tensors, modelopt
from tiny_models import block_output, build, prompt, tokens

ROOT = Path(os.environ["NARROWMM_MODELS_DIR"], "files")
NAMES = [f"{producer.__name__}-{name}" for producer, cases in CASES.items() for name in cases]
REORDERED = "gptqmodel-reordered"


@pytest.mark.parametrize("name", [name for name in NAMES if name != REORDERED])
def test_the_layer_and_the_logits_are_the_producers(name):
    theirs = load_file(ROOT / f"{name}.safetensors")
    layer = nm.MoE.from_checkpoint(ROOT / name, layer=0, device="cpu")
    assert [weights.format for weights in layer.weights()] == ["int4"] * 3
    assert_rows_close(layer(theirs["x"].flatten(0, 1)), theirs["y"].flatten(0, 1), LAYER_BOUND)
    model = nm.transformers.load(ROOT / name, device="cpu")
    assert isinstance(model.model.layers[0].self_attn.q_proj, nm.Linear)
    with torch.no_grad():
        assert row_errors(model(theirs["ids"]).logits, theirs["logits"]).median() < LAYER_BOUND


def test_reordered_groups_are_refused_by_name():
    with pytest.raises(ValueError, match="desc_act is True"):
        nm.transformers.load(ROOT / REORDERED, device="cpu")


@pytest.mark.parametrize(
    ("write", "recipe", "changes", "format", "act_format"),
    [
        (compressed_tensors, "W4AFP8", {}, "int4", "fp8_row"),
        (compressed_tensors, "W4A16_ASYM", {"group_size": 64}, "int4", None),
        (compressed_tensors, "MXFP4", {}, "mxfp4", "fp8_group"),
        (compressed_tensors, "FP8_BLOCK", {"block_structure": [32, 32]}, "fp8_block", "fp8_group"),
        (compressed_tensors, "W8A16", {}, "int8", None),
        (modelopt, "INT8_WEIGHT_ONLY_CFG", {}, "int8", None),
        (modelopt, "FP8_PER_CHANNEL_PER_TOKEN_CFG", {}, "fp8_row", "fp8_row"),
        (modelopt, "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", {}, "fp8_block", "fp8_group"),
        (modelopt, "MXFP8_DEFAULT_CFG", {}, "mxfp8", "mxfp8"),
        (modelopt, "MXFP4_DEFAULT_CFG", {}, "mxfp4", "fp8_group"),
        (modelopt, "W4A16_NVFP4_CFG", {}, "nvfp4", None),
    ],
)
def test_the_schemes_that_ci_leaves_out(write, recipe, changes, format, act_format, tmp_path):
    reference = write(build("qwen3", moe_intermediate_size=256), tmp_path, recipe, **changes)
    model = nm.transformers.load(tmp_path, device="cpu", act_format=None)
    assert row_errors(model(prompt()).logits, reference(prompt()).logits).median() < 2e-2
    expected = block_output(reference, tokens())
    layer = nm.MoE.from_checkpoint(tmp_path, layer=1, device="cpu", act_format=None)
    assert [weights.format for weights in layer.weights()] == [format] * 3
    assert_rows_close(layer(tokens()), expected, LAYER_BOUND)
    if act_format is not None:
        layer = nm.MoE.from_checkpoint(tmp_path, layer=1, device="cpu", act_format=act_format)
        # E4M3 rounds by 2.7% RMS, which enters through gate, up and down.
        assert LAYER_BOUND < row_errors(layer(tokens()), expected).median() < 0.06
