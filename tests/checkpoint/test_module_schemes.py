"""Each module follows its own scheme, and its scales are checked and kept as they are."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import narrowmm as nm
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits
from producers import compressed_tensors, deepseek_fp8, integers
from tiny_models import EXPERTS, block_output, build, edit_json, edit_tensors, tokens

STEM = "model.layers.1.mlp.experts."
FP8_WEIGHTS = {"num_bits": 8, "type": "float", "strategy": "tensor"}


def read(folder, device="cpu", **options):
    return nm.MoE.from_checkpoint(folder, layer=1, device=device, **options)


def declare(folder, **settings):
    edit_json(folder / "config.json", quantization_config=settings)


def put(folder, changes):
    """Sets tensors of the experts, or removes those given as None."""

    def edit(tensors):
        for name, value in changes.items():
            tensors.pop(STEM + name, None)
            if value is not None:
                tensors[STEM + name] = torch.as_tensor(value)

    edit_tensors(folder, edit)


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    return folder, block_output(compressed_tensors(build("qwen3"), folder, "FP8"), tokens())


@pytest.fixture
def fp8(calibrated, tmp_path):
    """A folder in FP8 with input scales, and its block's output."""
    return shutil.copytree(calibrated[0], tmp_path / "fp8"), calibrated[1]


@pytest.mark.parametrize("experts_first", [False, True])
@pytest.mark.parametrize("experts", ["re:.*experts.*", "Linear"])
def test_other_modules_groups_do_not_matter(fp8, experts, experts_first):
    folder, expected = fp8
    rotation = {"apply": [{"targets": ["re:.*v_proj"], "location": "input"}]}
    groups = [
        {"targets": ["re:.*[qk]_proj"], "weights": FP8_WEIGHTS, "input_activations": FP8_WEIGHTS},
        {"targets": ["re:.*v_proj"], "weights": {"num_bits": 3, "actorder": "group"}},
        {"targets": [experts], "weights": FP8_WEIGHTS},
    ][:: -1 if experts_first else 1]
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    settings["transform_config"] = {"config_groups": {"r": rotation}}
    declare(folder, **settings, config_groups={f"g{n}": g for n, g in enumerate(groups)})
    assert_rows_close(read(folder)(tokens()), expected, LAYER_BOUND)
    rotation["apply"][0]["targets"] = ["Linear"]
    declare(folder, **settings)
    with pytest.raises(ValueError, match=r"transform_config.* rotates"):
        read(folder)


def test_modelopt_gives_each_module_its_algorithm(fp8):
    folder, _ = fp8
    others = {"model.layers.1.self_attn.q_proj": {"quant_algo": "W4A8_AWQ"}}
    for algorithm, act_format in (("FP8", "fp8"), ("FP8_PB_WO", None)):
        layers = others | {STEM[:-1]: {"quant_algo": algorithm}}
        declare(folder, quant_algo="MIXED_PRECISION", quantized_layers=layers)
        assert read(folder).act_format == act_format
    declare(folder, quant_algo="MIXED_PRECISION", quantized_layers={STEM[:-1]: {"quant_algo": "X"}})
    with pytest.raises(ValueError, match=r"experts\.quant_algo is 'X'"):
        read(folder)


@pytest.mark.parametrize("scale", [float("nan"), float("inf"), 0.0, -1.0, 1e-44, None])
@pytest.mark.parametrize(("role", "lost"), [("up", "input_scale"), ("down", "intermediate_scale")])
def test_a_scale_that_cannot_work_is_measured(fp8, scale, role, lost):
    folder, expected = fp8
    put(folder, {f"5.{role}_proj.input_scale": scale})
    layer = read(folder)
    assert {"input_scale", "intermediate_scale"} - layer.state_dict().keys() == {lost}
    assert_rows_close(layer(tokens()), expected, 0.1)


@pytest.mark.parametrize("scale", [1e4, 1e30])
def test_one_experts_huge_scale_does_not_erase_the_tokens(fp8, scale):
    folder, expected = fp8
    put(folder, {"5.up_proj.input_scale": scale})
    assert_rows_close(read(folder)(tokens()), expected, 0.1)


def test_a_group_may_name_modules_as_transformers_does(tmp_path):
    model = compressed_tensors(build("mixtral"), tmp_path, "FP8_DYNAMIC")
    groups = {
        "all": {"targets": ["Linear"], "weights": FP8_WEIGHTS, "input_activations": FP8_WEIGHTS},
        "experts": {"targets": [r"re:.*mlp\.experts\.\d+\.\w+_proj"], "weights": FP8_WEIGHTS},
    }
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    declare(tmp_path, **settings, config_groups=groups)
    assert_rows_close(read(tmp_path)(tokens()), block_output(model, tokens()), LAYER_BOUND)


@pytest.mark.parametrize(
    "settings",
    [
        {"quant_algo": "fp8"},
        {"quant_method": "modelopt"},
        {"quant_method": "FP8", "scale_fmt": "fp32"},
        {"quant_method": "fbgemm_fp8"},
    ],
)
def test_other_names_of_one_scheme(fp8, settings):
    folder, _ = fp8
    expected = read(folder)(tokens())
    (folder / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    declare(folder, **settings)
    assert torch.equal(read(folder)(tokens()), expected)


def test_calibration_that_is_not_used_does_not_matter(fp8):
    folder, expected = fp8
    put(folder, {"0.up_proj.input_scale": None, "1.down_proj.input_scale": torch.zeros(0, 3)})
    put(folder, {"2.up_proj.input_quantizer._amax": 3.0})
    assert_rows_close(read(folder, act_format=None)(tokens()), expected, LAYER_BOUND)


def test_a_weights_scale_must_be_finite(fp8):
    put(fp8[0], {"5.up_proj.weight_scale": float("nan")})
    with pytest.raises(ValueError, match=r"5\.up_proj\.weight_scale gives a scale that is not"):
        read(fp8[0])


def test_all_ranks_quantise_tokens_for_the_widest_expert(fp8):
    folder, _ = fp8
    put(folder, {"7.gate_proj.input_scale": 2.0, "7.down_proj.input_scale": 4.0})
    states = [read(folder, ep=(rank, 2)).state_dict() for rank in range(2)]
    assert [state["input_scale"] for state in states] == [2.0, 2.0]
    assert [(state["intermediate_scale"] == 4).tolist() for state in states] == [
        [False] * 4,
        [False] * 3 + [True],
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_the_default_type_and_autocast_change_nothing(fp8, dtype):
    folder, _ = fp8
    put(folder, {"2.down_proj.input_scale": 1.001e-9, "2.up_proj.weight_scale": 1.001e-9})
    expected = read(folder).state_dict()
    torch.set_default_dtype(dtype)
    try:
        with torch.autocast("cpu", torch.float16):
            state = read(folder).state_dict()
    finally:
        torch.set_default_dtype(torch.float32)
    assert state["intermediate_scale"][2] == torch.tensor(1.001e-9)
    for name, tensor in expected.items():
        assert state[name].dtype == tensor.dtype
        assert torch.equal(state[name].float(), tensor.float())


def fuse(folder, scale_name):
    """As transformers holds FP8 experts: stacked, with up and its scales under gate and its."""

    def edit(tensors):
        def stack(role, ending):
            parts = [tensors.pop(f"{STEM}{id}.{role}_proj.{ending}") for id in range(EXPERTS)]
            return torch.stack([torch.atleast_2d(part) for part in parts])

        for old, new in (("weight", ""), (scale_name, "_scale_inv")):
            both = torch.cat((stack("gate", old), stack("up", old)), 1)
            tensors[f"{STEM}gate_up_proj{new}"] = both
            tensors[f"{STEM}down_proj{new}"] = stack("down", old)
        for name in [name for name in tensors if name.endswith("input_scale")]:
            del tensors[name]

    edit_tensors(folder, edit)


def test_fused_gate_and_up_with_a_scale_each(fp8):
    folder, expected = fp8
    fuse(folder, "weight_scale")
    declare(folder, quant_method="fp8")
    assert load_file(folder / "model.safetensors")[STEM + "gate_up_proj_scale_inv"].shape[1:] == (
        2,
        1,
    )
    assert read(folder).act_format == "fp8"
    assert_rows_close(read(folder, act_format=None)(tokens()), expected, LAYER_BOUND)


def test_fused_gate_and_up_with_blocks_of_their_own(tmp_path):
    deepseek_fp8(build("qwen3", moe_intermediate_size=192), tmp_path)
    expected = read(tmp_path, tp=(1, 2))(tokens())
    fuse(tmp_path, "weight_scale_inv")
    assert_same_bits(read(tmp_path, tp=(1, 2))(tokens()), expected)


@pytest.mark.parametrize(
    ("ending", "dtype"), [("scale", torch.float8_e8m0fnu), ("weight_scale_inv", torch.uint8)]
)
def test_block_scales_that_are_powers_of_two(tmp_path, ending, dtype):
    reference = deepseek_fp8(build("qwen3"), tmp_path, torch.float8_e8m0fnu)

    def rename(tensors):
        for name in [name for name in tensors if name.endswith("scale_inv")]:
            tensors[name.replace("weight_scale_inv", ending)] = tensors.pop(name).view(dtype)

    edit_tensors(tmp_path, rename)
    declare(tmp_path, quant_method="fp8", fmt="float8_e4m3fn", scale_fmt="ue8m0")
    expected = block_output(reference, tokens())
    assert_rows_close(read(tmp_path, act_format=None)(tokens()), expected, LAYER_BOUND)


def test_a_shared_expert_that_cannot_meet_the_tokens_takes_its_own(tmp_path):
    model = build("kimi", moe_intermediate_size=256)
    compressed_tensors(model, tmp_path / "routed", "NVFP4", r"experts\.\d+\.")
    reference = deepseek_fp8(model, tmp_path / "shared")
    shared = load_file(tmp_path / "shared/model.safetensors")
    edit_tensors(
        tmp_path / "routed", lambda t: t.update({k: shared[k] for k in shared if "shared" in k})
    )
    layer = read(tmp_path / "routed", act_format="nvfp4")
    assert (layer.act_format, layer.shared.act_format) == ("nvfp4", "fp8_group")
    assert_rows_close(layer(tokens()), block_output(reference, tokens()), 0.3)


@pytest.mark.parametrize(
    ("preset", "changes"), [("W8A8", {}), ("FP8_BLOCK", {"block_structure": [32, 32]})]
)
def test_eight_bit_weights_with_16_bit_tokens(tmp_path, preset, changes):
    expected = block_output(
        compressed_tensors(build("qwen3"), tmp_path, preset, **changes), tokens()
    )
    assert_rows_close(read(tmp_path, act_format=None)(tokens()), expected, LAYER_BOUND)


def test_mxfp4_codes_stored_as_int8(tmp_path):
    compressed_tensors(build("qwen3"), tmp_path, "MXFP4A16")
    expected = read(tmp_path)(tokens())

    def rename(tensors):
        for name in [name for name in tensors if name.endswith("weight_packed")]:
            stem = name.removesuffix("weight_packed")
            tensors[stem + "weight"] = tensors.pop(name).view(torch.int8)
            tensors[stem + "scale"] = tensors.pop(stem + "weight_scale").view(torch.float8_e8m0fnu)

    edit_tensors(tmp_path, rename)
    declare(tmp_path, quant_method="fp8", scale_fmt="ue8m0", weight_block_size=[128, 128])
    assert_same_bits(read(tmp_path)(tokens()), expected)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("awq", {}),
        ("gptq", {}),
        ("gptq", {"sym": True, "desc_act": True, "static_groups": True}),
        ("gptq", {"checkpoint_format": "gptq_v2"}),
        ("gptq", {"desc_act": True, "meta": {"quantizer": ["gptqmodel"], "static_groups": True}}),
        ("gptq", {"meta": {"quantizer": ["gptqmodel:2.2.0"]}}),
    ],
)
def test_int4_values_are_the_stored_ones_exactly(tmp_path, method, settings):
    experts = integers(build("qwen3"), tmp_path, method, **settings).model.layers[1].mlp.experts
    gate, _, down = read(tmp_path, tp=(1, 2)).weights()
    assert_same_bits(gate.dequantize(), experts.gate_up_proj[:, 48:96])
    assert_same_bits(down.dequantize(), experts.down_proj[..., 48:])


def test_reordered_groups_and_other_layouts_are_refused(tmp_path):
    integers(build("qwen3"), tmp_path, "gptq")
    settings = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    for changes, message in (
        ({"desc_act": True}, "desc_act is True"),
        ({"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        ({"bits": 8}, "bits is 8"),
        ({"group_size": 16}, "has groups of 16"),
        ({"sym": True}, "qzeros is not 8 throughout"),
        ({"quant_method": "awq", "version": "gemv"}, "version is 'gemv'"),
        ({"quant_method": "awq"}, "qweight has shape"),
    ):
        declare(tmp_path, **settings | changes)
        with pytest.raises(ValueError, match=message):
            read(tmp_path)
    declare(tmp_path, **settings)
    put(tmp_path, {"4.up_proj.g_idx": torch.arange(128).flip(0).int() // 32})
    with pytest.raises(ValueError, match=r"4\.up_proj\.g_idx .* reordered"):
        read(tmp_path)
