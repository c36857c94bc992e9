"""The compatible quantisers and weight-preparing helpers, and the order of all arguments."""

import inspect

import pytest
import torch

import oracle
import upstream
from checks import assert_same_bits, capture
from narrowmm.compat import flashinfer, trtllm

TILE_ROWS = {0: 128, 1: 8, 2: None}  # by SfLayout


def assert_quantized(got, want, tile_rows):
    scales = want.scales.view(torch.uint8).flatten(0, -2)
    assert_same_bits(
        got[0].view(torch.uint8).flatten(0, -2), want.data.view(torch.uint8).flatten(0, -2)
    )
    assert_same_bits(
        got[1], upstream.tile_scales(scales[None], tile_rows)[0] if tile_rows else scales
    )


@pytest.fixture
def x(device):
    return torch.randn(200, 96, device=device).bfloat16()


@pytest.mark.parametrize("layout", TILE_ROWS)
def test_fp4_quantizers(x, layout):
    tile_rows = TILE_ROWS[layout]
    encode = torch.tensor([256.0], device=x.device)
    want = oracle.quantize(x, "nvfp4", 1 / 256)
    flags = (tile_rows is not None, tile_rows == 8)
    assert_quantized(flashinfer.fp4_quantize(x, encode, 16, False, *flags), want, tile_rows)
    got = flashinfer.fp4_quantize(x, 1 / encode, 16, False, *flags, True)
    assert_quantized(got, want, tile_rows)
    assert_quantized(flashinfer.nvfp4_quantize(x, encode, layout), want, tile_rows)
    got = flashinfer.mxfp4_quantize(x, sfLayout=layout)
    assert_quantized(got, oracle.quantize(x, "mxfp4"), tile_rows)

    each_row = 2.0 ** torch.randint(6, 9, (200,), device=x.device)
    want = oracle.quantize(x[:, None], "nvfp4", 1 / each_row)
    assert_quantized(flashinfer.fp4_quantize(x, each_row, 16, False, *flags), want, tile_rows)


def test_worked_example():
    x = torch.zeros(1, 16)
    x[0, :4] = torch.tensor([0.1, -1.3, 2.6, 6.5])
    data, scales = trtllm.fp4_quantize(x, torch.tensor([268.8]), 16)
    assert data[0, :3].tolist() == [0xA0, 0x74, 0]
    assert scales.tolist() == [0x79] + [0] * 511


def test_leading_dimensions_and_column_major_input(x):
    data, scales = flashinfer.fp4_quantize(x, None, 32, True)
    batched = trtllm.fp4_quantize(x.view(4, 50, 96), None, 32, True)
    assert_same_bits(batched[0], data.view(4, 50, 48))
    assert_same_bits(batched[1], scales.flatten())
    for got, want in zip(flashinfer.fp4_quantize(x.T, None, 32, True), (data, scales), strict=True):
        assert_same_bits(got.T, want)


def test_shuffled_nvfp4(x):
    want = oracle.quantize(x[None, :128], "nvfp4", 1 / 256)
    want = want._replace(
        data=upstream.shuffle(want.data, 32), scales=upstream.shuffle(want.scales, 32)
    )
    assert_quantized(flashinfer.nvfp4_quantize(x[:128], 256.0, do_shuffle=True), want, 128)


def test_per_token_nvfp4(x):
    x[7] = 0
    *got, scale = flashinfer.nvfp4_quantize(x, 1 / 2688, 2, per_token_activation=True)
    torch.testing.assert_close(scale, x.float().abs().amax(1) / 2688, rtol=1e-6, atol=1e-37)
    assert_quantized(got, oracle.quantize(x[:, None], "nvfp4", scale), None)


def test_per_token_nvfp4_ignores_the_ambient_type(x):
    def quantized(**options):
        return flashinfer.nvfp4_quantize(x * 2**-12, 1 / 2688, per_token_activation=True, **options)

    want = quantized()
    torch.set_default_dtype(torch.float16)
    try:
        with torch.autocast(x.device.type):
            got = quantized(out_scale=torch.tensor(4.0, dtype=torch.float32, device=x.device))
    finally:
        torch.set_default_dtype(torch.float32)
    for result, expected in zip(got, (*want[:2], want[2] * 4), strict=True):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_nvfp4_keeps_a_value_that_is_not_finite(x, value, per_token):
    x[3, 5] = value
    scale = 1 / 2688 if per_token else 256.0
    data, scales, *factors = flashinfer.nvfp4_quantize(x, scale, 2, per_token_activation=per_token)
    blocks = scales.view(torch.float8_e4m3fn).float() * (factors[0][:, None] if factors else 1)
    assert not blocks[3, 0].isfinite()
    assert blocks[4].isfinite().all()
    assert data.shape == (200, 48)


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.nan, torch.inf, 1e-50])
def test_a_global_scale_that_cannot_work_is_refused(scale):
    with pytest.raises(ValueError, match="a_global_sf"):
        flashinfer.nvfp4_quantize(torch.ones(4, 32), scale)


def test_nvfp4_without_a_global_scale_takes_one(x):
    got = flashinfer.fp4_quantize(x, backend="auto", nvfp4_4over6=None, batch_invariant=True)
    assert_quantized(got, oracle.quantize(x, "nvfp4", 1.0), 128)


def test_an_alignment_past_the_limit_is_refused():
    with pytest.raises(ValueError, match="alignment"):
        flashinfer.mxfp8_quantize(torch.ones(4, 32), alignment=2**30)


def test_scales_are_interleaved_into_out():
    scales = torch.randint(256, (5, 6), dtype=torch.uint8)
    out = torch.empty(128 * 8, dtype=torch.uint8)
    assert flashinfer.block_scale_interleave(scales, out=out) is out
    assert_same_bits(out, upstream.tile_scales(scales[None]).flatten())


def test_mxfp8_pads_to_the_alignment(x):
    want = oracle.quantize(torch.nn.functional.pad(x, (0, 32)), "mxfp8")
    for swizzled in (False, True):
        data, scales = flashinfer.mxfp8_quantize(x, swizzled, 64)
        assert (data.dtype, scales.ndim) == (torch.float8_e4m3fn, 1)
        assert_quantized((data, scales.view(-1, 4)), want, 128 if swizzled else None)


def test_quantizers_compile_and_replay(x):
    encode = torch.tensor([256.0], device=x.device)

    def run(x):
        linear = flashinfer.nvfp4_quantize(x, encode, flashinfer.SfLayout.layout_linear)
        return (
            *linear,
            *flashinfer.fp4_quantize(x, encode),
            *trtllm.fp4_quantize(x, None, 32, True),
        )

    torch.compiler.reset()
    results = torch.compile(run, fullgraph=True, backend="aot_eager")(x)
    if x.is_cuda:
        graph, results = capture(lambda: run(x))
        x.normal_()
        graph.replay()
    for got, want in zip(results, run(x), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize(
    "change",
    [
        {"sf_vec_size": 32},
        {"global_scale": 2.0},
        {"nvfp4_4over6": object()},
        {"input": torch.zeros(1, 32).expand(2**31, 32)},
        {"global_scale": torch.ones(3)},
        {"backend": "triton"},
        {"input": torch.zeros(4, 24)},
        {"input": torch.zeros(4, 32, dtype=torch.float8_e4m3fn)},
        {"is_sf_8x4_layout": True, "is_sf_swizzled_layout": False},
    ],
)
def test_fp4_quantize_refuses_by_name(change):
    good = {"input": torch.zeros(4, 32), "global_scale": torch.ones(1)}
    with pytest.raises((ValueError, TypeError), match=f": {next(iter(change))} "):
        flashinfer.fp4_quantize(**good | change)


def test_row_helpers():
    w = torch.arange(256 * 128, dtype=torch.int16).view(256, 128)
    interleaved = upstream.interleave(w[None])
    assert_same_bits(flashinfer.reorder_rows_for_gated_act_gemm(w), interleaved[0])
    cache = {}
    for tile, run in ((128, 32), (64, 16)):
        assert_same_bits(flashinfer.shuffle_matrix_a(w, tile), upstream.shuffle(w[None], run)[0])
        second = flashinfer.get_w2_permute_indices_with_cache(cache, w, tile)
        assert_same_bits(w[second], upstream.shuffle(w[None], run)[0])
        first = flashinfer._maybe_get_cached_w3_w1_permute_indices(cache, w, tile)
        assert_same_bits(w[first], upstream.shuffle(interleaved, run)[0])
    first = flashinfer._maybe_get_cached_w3_w1_permute_indices(cache, w, 128)
    assert first[:10].tolist() == [0, 2, 4, 6, 8, 10, 12, 14, 128, 130]
    assert_same_bits(flashinfer.convert_to_block_layout(w, 64), upstream.block_major(w[None])[0])
    with pytest.raises(ValueError, match="multiple of 32"):
        flashinfer.shuffle_matrix_a(w[:48], 128)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16])
def test_scale_helpers(dtype, device):
    scales = torch.randint(1, 256, (2, 224, 6), device=device).to(dtype)
    tiled = flashinfer.block_scale_interleave(scales)
    assert_same_bits(tiled, upstream.tile_scales(scales).flatten())
    assert tiled[1621] == scales[0, 165, 5]
    want = upstream.tile_scales(upstream.shuffle(scales, 32))[0].flatten()
    assert_same_bits(flashinfer.shuffle_matrix_sf_a(scales[0], 128), want)


GROUPS = {
    "L": "routing_logits routing_bias",
    "X": "hidden_states",
    "Xs": "hidden_states hidden_states_scale",
    "W1": "gemm1_weights",
    "W1s": "gemm1_weights gemm1_weights_scale",
    "W2": "gemm2_weights",
    "W2s": "gemm2_weights gemm2_weights_scale",
    "A": "gemm1_alpha gemm1_beta gemm1_clamp_limit",
    "C": "num_experts top_k n_group topk_group intermediate_size local_expert_offset "
    "local_num_experts routed_scaling_factor",
    "r": "routing_method_type",
    "S": "use_shuffled_weight weight_layout",
    "F": "do_finalize enable_pdl",
    "t": "tune_max_num_tokens",
    "a": "activation_type",
    "N": "norm_topk_prob routing_replay_out",
    "R": "routing_replay_out",
    "o": "output",
    "D": "gemm1_lora_delta",
    "q": "fp8_quantization_type",
    "h": "num_fused_shared_experts",
    "V": "valid_hidden_size valid_intermediate_size",
    "w": "workspace_buffer",
    "Y": "hidden_states_scale_layout workspace_buffer nvfp4_4over6",
    "Z": "localized_weights localized_streams localized_sm_count fc2_input_out",
}
# For each call: what both twins start with, then the rest of each.
SIGNATURES = {
    "bf16": ("X W1 W2 C r S F", "t a N A o w", "D t a R A o w"),
    "fp8_per_tensor_scale": (
        "X W1 output1_scales_scalar output1_scales_gate_scalar W2 output2_scales_scalar C "
        "use_routing_scales_on_input r F",
        "t a N o gemm1_clamp_limit w",
        "t a R o gemm1_clamp_limit w",
    ),
    "fp8_block_scale": (
        "Xs W1s W2s C r S F",
        "t q h a N A o V gemm1_bias gemm2_bias w",
        "D o t q a A V w",
    ),
    "fp4_block_scale": (
        "Xs W1s gemm1_bias A W2s gemm2_bias output1_scale_scalar output1_scale_gate_scalar "
        "output2_scale_scalar C r F a per_token_scale o t",
        "N h V Y Z",
        "D V h Y routing_metadata Z",
    ),
    "mxint4_block_scale": ("X W1s A W2s C r F", "o t N V w", "D o t V w"),
}


@pytest.mark.parametrize("stem", SIGNATURES)
def test_arguments_are_in_upstream_order(stem):
    common, from_logits, routed = SIGNATURES[stem]
    given = "topk_ids" if stem in ("bf16", "mxint4_block_scale") else "topk_ids routing_bias"
    for name, short in (
        (f"trtllm_{stem}_moe", f"L {common} {from_logits}"),
        (f"trtllm_{stem}_routed_moe", f"{given} {common} {routed}"),
    ):
        want = " ".join(GROUPS.get(word, word) for word in short.split()).split()
        assert list(inspect.signature(getattr(flashinfer, name)).parameters) == want
