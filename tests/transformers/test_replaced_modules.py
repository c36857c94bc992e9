"""A module that narrowmm replaces or serves computes what it did, or is refused by name."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM

import narrowmm as nm
import narrowmm.transformers
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits
from model_checks import assert_same_logits, choices, gated_forward, moe_calls, replace_forward
from tiny_models import HIDDEN, build, moe_block, prompt, tokens

WAYS = {
    "convert": nm.convert,
    "in place": lambda model: model.set_experts_implementation("narrowmm"),
}
MORE = {
    "scaled": lambda m, x, ids, w: 1.02 * gated_forward(m, x, ids, w),
    "clamped input": lambda m, x, ids, w: gated_forward(m, x.clamp(-50, 50), ids, w),
    "renormalised": lambda m, x, ids, w: gated_forward(m, x, ids, w / w.sum(1, keepdim=True)),
    "one expert off": lambda m, x, ids, w: gated_forward(m, x, ids, w * (ids != 7)),
}


def run(model):
    return moe_block(model).experts(tokens(), *choices())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("more", MORE)
def test_experts_that_do_more_are_refused(more, way):
    model = build("mixtral")
    replace_forward(moe_block(model).experts, MORE[more])
    with pytest.raises(ValueError, match=r"MixtralExperts\.forward does more"):
        WAYS[way](model)
        run(model)


@pytest.mark.parametrize("way", WAYS)
def test_an_unknown_tensor_or_an_inner_hook_is_refused(way):
    model = build("mixtral")
    experts = moe_block(model).experts
    experts.gain = nn.Parameter(torch.ones(8))
    with pytest.raises(ValueError, match="holds gain"):
        WAYS[way](model)
        run(model)
    del experts.gain
    experts.act_fn.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="act_fn has a hook"):
        WAYS[way](model)
        run(model)


@pytest.mark.parametrize("way", WAYS)
def test_a_norm_of_each_experts_output_is_applied(way, device):
    model = build("mixtral")
    experts = moe_block(model).experts
    experts.has_post_expert_norm = True
    experts.post_expert_norm = nn.RMSNorm(HIDDEN, eps=1e-6, dtype=torch.bfloat16)
    experts.post_expert_norm.requires_grad_(False).weight.uniform_(0.5, 2)
    norm = {"_apply_post_expert_norm": lambda m, rows, ids: m.post_expert_norm(rows)}
    replace_forward(experts, gated_forward, **norm)
    ids, weights = choices()
    expected = copy.deepcopy(experts).float()(tokens().float(), ids, weights.float())
    WAYS[way](model.to(device))
    y = moe_block(model).experts(tokens(device=device), ids.to(device), weights.to(device))
    assert_rows_close(y, expected, LAYER_BOUND)


def test_an_activation_with_a_kernel_from_the_hub_is_no_hook():
    class Kernel(nn.Module):
        def forward(self, x):
            raise RuntimeError("this runs on a GPU only")

    model, reference = build("mixtral"), build("mixtral")
    activation = moe_block(model).experts.act_fn
    activation.kernel_layer_name, activation.forward = "SiLU", Kernel.forward.__get__(activation)
    assert_same_logits(nm.convert(model), reference)


def test_a_limit_that_changes_after_the_first_call_takes_effect():
    model, reference = build("gpt_oss"), build("gpt_oss")
    model.set_experts_implementation("narrowmm")
    run(model)
    moe_block(model).experts.limit = moe_block(reference).experts.limit = 0.5
    ids, weights = choices()
    expected = moe_block(reference).experts.float()(tokens().float(), ids, weights.float())
    assert_rows_close(moe_block(model).experts(tokens(), ids, weights), expected, LAYER_BOUND)


def test_a_gate_function_that_is_replaced_after_the_first_call_takes_effect():
    model = build("gpt_oss")
    model.set_experts_implementation("narrowmm")
    run(model)
    experts, (ids, weights) = moe_block(model).experts, choices()
    experts._apply_gate = lambda both: nn.functional.gelu(both[..., :128]) * both[..., 128:]
    y = experts(tokens(), ids, weights)
    model.set_experts_implementation("eager")
    expected = experts.float()(tokens().float(), ids, weights.float())
    assert_rows_close(y, expected, LAYER_BOUND)


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_parametrised_experts_run_with_their_effective_weights(family, way):
    model, reference = build(family), build(family)
    parametrize.register_parametrization(moe_block(model).experts, "down_proj", Doubled())
    moe_block(reference).experts.down_proj.mul_(2)
    ids, weights = choices()
    for each in (model, reference):
        WAYS[way](each)
    assert_same_bits(*(moe_block(m).experts(tokens(), ids, weights) for m in (model, reference)))


def test_convert_refuses_to_lose_a_hook_on_experts():
    model = build("mixtral")
    moe_block(model).experts.register_forward_hook(lambda module, inputs, y: -y)
    with pytest.raises(ValueError, match=r"convert: model\.layers\.1\.mlp\.experts: it has a hook"):
        nm.convert(model)


class Clipped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-100, 100)


class Spelled(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


def test_only_linear_layers_that_are_a_plain_product_are_converted():
    layers = [Clipped(64, 64), nn.Linear(64, 64), nn.Linear(64, 64), Spelled(64, 64)]
    model = nn.Sequential(*layers).bfloat16().requires_grad_(False)
    model[1].register_forward_hook(lambda module, inputs, y: -y)
    parametrize.register_parametrization(model[2], "weight", Doubled())
    x = torch.randn(4, 64).bfloat16()
    expected = model(x)
    with pytest.warns(UserWarning, match=r"stay as they are: 0, 1, 2 \(3 in all\)"):
        nm.convert(model, linear=True)
    assert [isinstance(layer, nm.Linear) for layer in model] == [False, False, False, True]
    assert_rows_close(model(x), expected, LAYER_BOUND)


@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
def test_the_weight_of_a_converted_linear_layer_can_be_read_but_not_written(format, device):
    model = nn.Sequential(nn.Linear(64, 32, bias=False)).to(device).requires_grad_(False)
    weight = model[0].weight.clone()
    expected = weight.bfloat16() if format == "bf16" else nm.quantize(weight, format).dequantize()
    layer = nm.convert(model, quantize=format, linear=True, search=False)[0]
    assert (layer.weight.dtype, layer.weight.shape, layer.bias) == (torch.float32, (32, 64), None)
    assert_same_bits(layer.weight.T @ weight, expected.float().T @ weight)
    assert_same_bits(layer.weight[3:].clone(), expected.float()[3:])
    with pytest.raises(ValueError, match="cannot be changed in place"):
        layer.weight.data[0] += 1
    assert copy.deepcopy(model).half()[0].weight.dtype == torch.float16


def test_a_model_that_multiplies_by_a_linear_layers_weight_runs():
    sizes = {"num_experts": 8, "intermediate_size": 64, "mamba_dt_rank": 32, "mamba_d_state": 16}
    layers = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
    reference = build("jamba", **sizes, **layers)
    assert_same_logits(nm.convert(copy.deepcopy(reference), linear=True), reference)


def test_a_converted_layer_sees_none_of_a_change_to_the_originals():
    model = build("gpt_oss")
    originals = list(moe_block(model).experts.parameters())
    experts = moe_block(nm.convert(model)).experts
    ids, weights = choices()
    before = experts(tokens(), ids, weights)
    for tensor in originals:
        tensor.mul_(2)
    assert_same_bits(experts(tokens(), ids, weights), before)


def test_the_probe_ignores_the_callers_defaults_and_spares_their_random_numbers():
    model, reference = build("qwen3"), nm.convert(build("qwen3"), quantize="nvfp4")
    state = torch.get_rng_state()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.autocast("cpu"):
            nm.convert(model, quantize="nvfp4")
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), state)
    assert_same_bits(model(prompt()).logits, reference(prompt()).logits)


def test_the_option_says_why_narrowmm_would_not_run(tmp_path):
    from transformers.integrations.mxfp4 import Mxfp4GptOssExperts

    jet = build("jetmoe", kv_channels=32, intermediate_size=32, num_attention_heads=4)
    with pytest.raises(ValueError, match=r"JetMoe.*experts interface"):
        jet.set_experts_implementation("narrowmm")
    with pytest.raises(ValueError, match=r"JetMoe.*experts interface"):
        AutoModelForCausalLM.from_config(jet.config, experts_implementation="narrowmm")
    dense = build("llama", intermediate_size=32)
    dense.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="narrowmm")
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        AutoModelForCausalLM.from_config(dense.config, experts_implementation="narrowmm")
    model = build("gpt_oss")
    moe_block(model).experts = Mxfp4GptOssExperts(model.config)
    with pytest.raises(ValueError, match=r"narrowmm\.transformers\.load runs"):
        model.set_experts_implementation("narrowmm")


def test_llama4_can_be_switched_on_and_off():
    model = build("llama4")
    model.set_experts_implementation("narrowmm")
    assert moe_calls(model) == 2
    model.set_experts_implementation("eager")
    assert moe_calls(model) == 0


def test_llama4_runs_with_a_layer_on_disk(tmp_path):
    pytest.importorskip("accelerate")
    reference = build("llama4")
    reference.save_pretrained(tmp_path)
    on_cpu = ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"]
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path,
        experts_implementation="narrowmm",
        device_map={**dict.fromkeys(on_cpu, "cpu"), "model.layers.1": "disk"},
        offload_folder=tmp_path / "offload",
    )
    with torch.no_grad():
        assert_same_logits(model, reference)
        assert moe_calls(model) == 2


@pytest.mark.parametrize("family", ["gpt_oss", "llama4"])
def test_the_first_call_may_be_a_compiled_one(family):
    model, reference = build(family), build(family)
    for each in (model, reference):
        each.config._experts_implementation = "narrowmm"
        if family == "gpt_oss":
            moe_block(each, 0).experts.limit = 0.5

    def both_blocks(each, x):
        return [moe_block(each, layer)(x)[0] for layer in (0, 1)]

    compiled = torch.compile(both_blocks, fullgraph=True, backend="aot_eager")
    x = tokens()[None]
    for y, expected in zip(compiled(model, x), both_blocks(reference, x), strict=True):
        assert_same_bits(y, expected)


def test_the_first_call_may_be_an_exported_one():
    model = build("gpt_oss")
    model.config._experts_implementation = "narrowmm"
    block, x = moe_block(model), tokens()[None]
    y = torch.export.export(block, (x,)).module()(x)
    assert_same_bits(y[0], block(x)[0])


def test_layers_that_are_compiled_one_by_one_share_a_graph():
    model = build("qwen3")
    model.set_experts_implementation("narrowmm")
    graphs = []
    torch.compiler.reset()
    backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
    compiled = torch.compile(lambda block, x: block(x), fullgraph=True, backend=backend)
    for layer in (0, 1):
        block = moe_block(model, layer)
        assert_same_bits(compiled(block, tokens()[None]), block(tokens()[None]))
    assert len(graphs) == 1


def fp8_experts(format, width, block, scale_dtype):
    """transformers' module with scales as its loader leaves them, and its dequantised twin."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

    model = build("qwen3", moe_intermediate_size=width)
    plain = copy.deepcopy(moe_block(model).experts).float()
    plain.gate_up_proj[:, width:] *= 4
    replace_with_fp8_linear(model, quantization_config=FineGrainedFP8Config(), pre_quantized=True)
    experts = moe_block(model).experts
    experts.block_size = block
    for name, halves in (("gate_up_proj", 2), ("down_proj", 1)):
        data, scales = [], []
        for values in getattr(plain, name).chunk(halves, 1):
            q = nm.quantize(values.contiguous(), format)
            found = q.global_scale[:, None, None] if q.scales is None else q.scales
            if scale_dtype != found.dtype:
                found = found.log2().ceil().exp2()
                q = nm.QTensor(format, q.data, found)
                found = found.to(torch.float8_e8m0fnu).view(scale_dtype)
            values.copy_(q.dequantize())
            data.append(q.data.view(torch.int8) if format == "mxfp4" else q.data)
            scales.append(found.view(torch.uint8))
        experts._parameters[name] = nn.Parameter(torch.cat(data, 1), requires_grad=False)
        joined = torch.cat(scales, 1).view(scale_dtype)
        experts._parameters[name + "_scale_inv"] = nn.Parameter(joined, requires_grad=False)
    return model, plain


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("format", "width", "block", "scale_dtype"),
    [
        ("fp8_block", 256, (128, 128), torch.float32),
        ("fp8_block", 128, (128, 128), torch.uint8),
        ("fp8_block", 64, (128, 128), torch.float8_e8m0fnu),
        ("fp8", 96, None, torch.float32),
        ("mxfp8", 96, (1, 32), torch.uint8),
        ("mxfp4", 64, (128, 128), torch.uint8),
    ],
)
def test_the_quantised_experts_of_transformers(format, width, block, scale_dtype, way, device):
    model, plain = fp8_experts(format, width, block, scale_dtype)
    ids, weights = choices()
    expected = gated_forward(plain, tokens().float(), ids, weights.float())
    block = moe_block(model)
    block.experts.to(device)
    if way == "convert":
        nm.convert(block)
    else:
        model.config._experts_implementation = "narrowmm"
    y = block.experts(tokens(device=device), ids.to(device), weights.to(device))
    # FP8 tokens are rounded by 2.7% RMS, which enters through gate, up and down.
    assert_rows_close(y, expected, LAYER_BOUND if format.startswith("mx") else 0.1)
