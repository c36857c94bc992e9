"""Quantised checkpoints, through MoE.from_checkpoint and narrowmm.transformers.load."""

import json
import re
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

import narrowmm as nm
import narrowmm.transformers
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits, row_errors
from producers import compressed_tensors, deepseek_fp8, gpt_oss_mxfp4, integers, modelopt
from tiny_models import block_output, build, edit_json, edit_tensors, prompt, tokens

WIDE = {"moe_intermediate_size": 256}
ROUTED_ONLY = r"experts\.\d+\."


def case(name, family, changes, write, format, act_format=None, *, slow=False):
    marks = [pytest.mark.slow] if slow else []
    return pytest.param((family, changes, write, format, act_format), id=name, marks=marks)


def ct(preset, **options):
    return partial(compressed_tensors, preset=preset, **options)


def nvidia(recipe):
    return partial(modelopt, recipe=recipe + "_DEFAULT_CFG")


UNEVEN = {"moe_intermediate_size": 192}
SHORT_SCALES = partial(deepseek_fp8, scale_dtype=torch.bfloat16)
KIMI_INT4 = ct("W4A16", pattern=ROUTED_ONLY, group_size=32)
CASES = [
    case("deepseek-fp8", "deepseek", WIDE, deepseek_fp8, "fp8_block", "fp8_group"),
    case("deepseek-fp8-192", "deepseek", UNEVEN, deepseek_fp8, "fp8_block", "fp8_group"),
    case("qwen3-fp8", "qwen3", UNEVEN, SHORT_SCALES, "fp8_block", "fp8_group"),
    case("gpt-oss", "gpt_oss", {}, gpt_oss_mxfp4, "mxfp4"),
    case("ct-nvfp4", "qwen3", {}, ct("NVFP4"), "nvfp4"),
    case("ct-mxfp4", "qwen3", {}, ct("MXFP4A16"), "mxfp4"),
    case("ct-mxfp8", "qwen3", {}, ct("MXFP8A16"), "mxfp8"),
    case("ct-fp8", "mixtral", {}, ct("FP8"), "fp8", "fp8"),
    case("ct-fp8-row", "qwen3", {}, ct("FP8_DYNAMIC"), "fp8_row", "fp8_row"),
    case("ct-fp8-block", "qwen3", WIDE, ct("FP8_BLOCK"), "fp8_block", "fp8_group"),
    case("ct-int4-128", "qwen3", WIDE, ct("W4A16"), "int4"),
    case("ct-int4-bytes", "qwen3", WIDE, ct("W4AFP8"), "int4"),
    case("ct-int4-kimi", "kimi", {}, KIMI_INT4, "int4"),
    case("ct-int4-zeros", "qwen3", WIDE, ct("W4A16_ASYM"), "int4"),
    case(
        "ct-int4-rows", "qwen3", {}, ct("W4A16_ASYM", strategy="channel", group_size=None), "int4"
    ),
    case(
        "ct-fp8-block-64",
        "qwen3",
        {},
        ct("FP8_BLOCK", block_structure=[64, 64]),
        "fp8_block",
        "fp8_group",
    ),
    case("ct-int8", "qwen3", {}, ct("W8A16", strategy="group", group_size=32), "int8"),
    case("awq", "qwen3", {}, partial(integers, method="awq"), "int4"),
    case("gptq", "mixtral", {}, partial(integers, method="gptq"), "int4"),
    case("modelopt-nvfp4", "qwen3", {}, nvidia("NVFP4"), "nvfp4", slow=True),
    case("modelopt-fp8", "qwen3", {}, nvidia("FP8"), "fp8", "fp8", slow=True),
    case("modelopt-nvfp4-llama4", "llama4", {}, nvidia("NVFP4"), "nvfp4", slow=True),
    case("modelopt-fp8-llama4", "llama4", {}, nvidia("FP8"), "fp8", "fp8", slow=True),
    case("modelopt-nvfp4-gpt-oss", "gpt_oss", {}, nvidia("NVFP4"), "nvfp4", slow=True),
]


@pytest.fixture(scope="module", params=CASES)
def written(request, tmp_path_factory):
    """The folder, the same model dequantised, and the formats that it should run in."""
    family, changes, write, format, act_format = request.param
    folder = tmp_path_factory.mktemp("quantized")
    return folder, write(build(family, **changes), folder), format, act_format


def read(folder, device="cpu", **options):
    return nm.MoE.from_checkpoint(folder, layer=1, device=device, **options)


def test_the_layer_and_its_shares_match_the_dequantised_model(written):
    folder, reference, format, _ = written
    x = tokens()
    expected = block_output(reference, x)
    layer = read(folder, act_format=None)
    assert [weights.format for weights in layer.weights()] == [format] * 3
    assert_rows_close(layer(x), expected, LAYER_BOUND)
    shares = [read(folder, act_format=None, tp=(t, 3), ep=(e, 2)) for t in range(3) for e in (0, 1)]
    total = sum(share(x, out_dtype=torch.float32) for share in shares)
    assert_rows_close(total, expected, LAYER_BOUND)


def test_fp8_runs_in_its_own_scheme_and_the_rest_in_16_bits(written, device):
    folder, reference, _, act_format = written
    layer, x = read(folder, device), tokens(device=device)
    assert layer.act_format == act_format
    errors = row_errors(layer(x).cpu(), block_output(reference, x))
    if act_format is None:
        assert errors.max() < LAYER_BOUND
    else:
        # E4M3 rounds by 2.7% RMS, which enters through gate, up and down.
        assert LAYER_BOUND < errors.median() < 0.06


def test_load_runs_the_whole_model_without_expanding_it(written):
    folder, reference, _, _ = written
    model = narrowmm.transformers.load(folder, device="cpu", act_format=None)
    # Rounding may tip a router's choice, which changes that token, so the median counts.
    assert row_errors(model(prompt()).logits, reference(prompt()).logits).median() < 2e-2
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    # The slack is for padding these tiny 4-bit matrices to 64 columns.
    assert held < 1.15 * (folder / "model.safetensors").stat().st_size
    model = narrowmm.transformers.load(folder, device="cpu")
    assert model.generate(prompt(), max_new_tokens=3).shape == (2, 12)


def test_load_allocates_nothing_for_the_weights_that_it_replaces(tmp_path, monkeypatch):
    gpt_oss_mxfp4(build("gpt_oss"), tmp_path)
    replace, sizes = torch.nn.Module.set_submodule, []

    def record(model, name, module):
        sizes.extend(p.untyped_storage().nbytes() for p in model.get_submodule(name).parameters())
        replace(model, name, module)

    monkeypatch.setattr(torch.nn.Module, "set_submodule", record)
    narrowmm.transformers.load(tmp_path, device="cpu")
    assert len(sizes) >= 8
    assert set(sizes) == {2}


def test_fp8_tokens_meet_shares_that_cut_a_block(tmp_path, device):
    reference = deepseek_fp8(build("qwen3", moe_intermediate_size=384), tmp_path)
    x = tokens(device=device)
    shares = [read(tmp_path, device, tp=(rank, 2)) for rank in range(2)]
    assert (shares[1].act_format, shares[1].weights()[2].column_phase) == ("fp8_group", 64)
    total = sum(share(x, out_dtype=torch.float32) for share in shares)
    assert_rows_close(total, block_output(reference, x), 0.1)


def test_calibrated_scales_are_the_checkpoints(tmp_path):
    compressed_tensors(build("qwen3"), tmp_path, "NVFP4")
    stem = "model.layers.1.mlp.experts.3."
    changes = {"up_proj": torch.tensor([8.0]), "down_proj": torch.tensor([4.0])}
    changes = {f"{stem}{name}.input_global_scale": value for name, value in changes.items()}
    edit_tensors(tmp_path, lambda tensors: tensors.update(changes))
    assert "input_scale" not in read(tmp_path).state_dict()
    state = read(tmp_path, act_format="nvfp4").state_dict()
    assert state["input_scale"] == 1 / 8
    assert state["intermediate_scale"].tolist() == pytest.approx(
        [1 / 168] * 3 + [1 / 4] + [1 / 168] * 4
    )


def test_a_shared_expert_in_another_format_moves_and_reloads_with_its_layer(tmp_path, device):
    reference = KIMI_INT4(build("kimi"), tmp_path)
    layer, other = read(tmp_path).to(device), read(tmp_path, device)
    for buffer in other.buffers():
        buffer.zero_()
    other.load_state_dict(layer.state_dict())
    other.warmup(24)
    x = tokens(device=device)
    expected = block_output(reference, x)
    assert other(x, out=x) is x
    assert_rows_close(x, expected, LAYER_BOUND)


@pytest.mark.slow
def test_modelopt_settings_in_a_file_of_their_own(tmp_path):
    modelopt(build("qwen3"), tmp_path, "NVFP4_DEFAULT_CFG")
    expected = read(tmp_path)(tokens())
    edit_json(tmp_path / "config.json", quantization_config=None)
    assert_same_bits(read(tmp_path)(tokens()), expected)


def test_the_names_of_openai(tmp_path):
    gpt_oss_mxfp4(build("gpt_oss"), tmp_path)
    expected = read(tmp_path)(tokens())

    def rename(tensors):
        for name in list(tensors):
            new = name.replace("model.layers.", "block.").replace("router", "gate")
            new = new.replace("experts.gate_up_proj", "mlp1").replace("experts.down_proj", "mlp2")
            tensors[re.sub("_(blocks|scales)$", r"_weight.\1", new)] = tensors.pop(name)

    edit_tensors(tmp_path, rename)
    assert "block.1.mlp.mlp1_weight.blocks" in load_file(tmp_path / "model.safetensors")
    config = {"num_hidden_layers": 2, "num_experts": 8, "experts_per_token": 2, "swiglu_limit": 7.0}
    config |= {"hidden_size": 128, "intermediate_size": 128}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_bits(read(tmp_path)(tokens()), expected)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"num_bits": 2}, r"config\.json: .*num_bits is 2"), ({"num_bits": 8}, "symmetric is False")],
)
def test_unsupported_schemes_are_refused(changes, message, tmp_path):
    compressed_tensors(build("qwen3", **WIDE), tmp_path, "W4A16_ASYM", **changes)
    with pytest.raises(ValueError, match=message):
        read(tmp_path)


@pytest.mark.parametrize(
    ("ending", "value", "message"),
    [
        ("weight_g_idx", torch.arange(128) % 4, "unsupported scheme"),
        ("weight_zero_point", torch.ones(96, 4), "unsupported scheme"),
        ("weight_scale", torch.ones(96, 3), r"has shape \[96, 3\]"),
    ],
)
def test_tensors_that_would_change_the_values_are_refused(ending, value, message, tmp_path):
    KIMI_INT4(build("kimi"), tmp_path)
    name = "model.layers.1.mlp.experts.2.up_proj." + ending
    edit_tensors(tmp_path, lambda tensors: tensors.update({name: value}))
    with pytest.raises(ValueError, match=f"{name} .*{message}"):
        read(tmp_path)


def test_a_byte_that_is_no_4_bit_code_is_refused(tmp_path):
    compressed_tensors(build("qwen3", moe_intermediate_size=128), tmp_path, "W4AFP8")
    name = "model.layers.1.mlp.experts.2.up_proj.weight"
    edit_tensors(tmp_path, lambda tensors: tensors[name][5, 7].fill_(8))
    with pytest.raises(ValueError, match=f"{name} has codes outside -8 to 7"):
        read(tmp_path)


def test_nothing_is_quantised_twice(tmp_path):
    deepseek_fp8(build("qwen3"), tmp_path)
    with pytest.raises(ValueError, match="already in fp8_block"):
        read(tmp_path, quantize="nvfp4")
