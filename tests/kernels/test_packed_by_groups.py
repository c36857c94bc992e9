"""MXFP4 weights with fp8_group tokens, whose first GEMM can quantise the intermediate."""

import pytest
import torch

from problems import Layer, Pair, skewed_logits

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("hopper")]

PAIR = Pair("fp8_group", "mxfp4")
SECOND_PASS = "t64w2s1c1d3b1k1"  # half a group wide
QUANTISING = ["t16w2s2c4d2b1k1", "t48w2s2c2d3b1k1", "t144w2s2c1d3b1k1"]


@pytest.mark.parametrize("config", QUANTISING)
def test_the_epilogue_quantises_like_a_second_pass(config):
    layer = Layer("cuda", PAIR, intermediate=384, batch_invariant=True)
    x, logits = layer.tokens(900), skewed_logits(900, 8, "cuda")
    x[:160] *= torch.exp2(torch.arange(-80.0, 80, device="cuda"))[:, None].to(x.dtype)
    x[200], x[201, 3], x[202, 7] = 0, torch.nan, torch.inf
    got, want = (layer.run(x, logits, config=f"{c}+{c}") for c in (config, SECOND_PASS))
    assert want[:130].isfinite().all() and want[203:].isfinite().all()
    assert want[201:203].isnan().all()
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "options",
    [
        {"fast_accum": True},
        {"fast_accum": True, "max_sms": 3, "biases": True},
        {"method": "llama4", "top_k": 1, "scale_on_input": True},
    ],
    ids=str,
)
def test_layer_options(options):
    Layer("cuda", PAIR, **options).check_tokens(1500, config=f"{QUANTISING[-1]}+{QUANTISING[-1]}")
