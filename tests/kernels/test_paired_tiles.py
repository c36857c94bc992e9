"""Two blocks of a cluster that each load half of the weights which both need."""

import pytest
import torch

import narrowmm as nm
import oracle
from checks import GEMM_BOUND, Guards, assert_rows_close, assert_same_bits
from problems import BF16, Layer, random_tokens, random_weights, skewed_logits

ALONE = "t160w2s2c1d4b1k1"
PAIRED = ALONE + "p"
# No tile, one, an even and an odd number of them, and more than one group.
ROWS = [0, 1, 160, 161, 320, 321, 7, 1100, 2700]


def shapes_only(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def default_config(tokens, hidden=4096, **options):
    up, down = shapes_only(8, 2048, hidden), shapes_only(8, hidden, 2048)
    layer = nm.MoE(up, up, down, routing=nm.Routing("renormalize", top_k=2), **options)
    return layer.configs(tokens)[0].split("+")


@pytest.mark.parametrize(
    ("tokens", "options", "paired"),
    [
        (512, {}, [False, False]),
        (4096, {}, [True, True]),
        (4096, {"hidden": 4096 + 256}, [True, False]),
        (4096, {"fast_sum": True}, [True, False]),
    ],
    ids=["one tile an expert", "several", "odd channel tiles", "fast_sum"],
)
def test_pairs_are_chosen_where_they_can_share(tokens, options, paired):
    assert [name.endswith("p") for name in default_config(tokens, **options)] == paired


@pytest.mark.parametrize("tokens", [768, 896])
def test_rows_that_would_fill_a_tile_of_one_slab_go_to_pairs(tokens):
    """Such a tile takes 1.4 times as long under uneven routing."""
    assert default_config(tokens) == [PAIRED, PAIRED]


def test_what_a_pair_cannot_do_is_refused():
    x, w = shapes_only(400, 512), shapes_only(512, 512)
    for weights, config, reason in (
        (w[:256], PAIRED, "an even number of channel tiles"),
        (w, "t64w2s1c1d4b1k2p", "no such paired tile"),
        (nm.pack(nm.quantize(w, "nvfp4")), "t128w2s2c1d4b1k1p", "not packed or shuffled"),
    ):
        with pytest.raises(ValueError, match=reason):
            nm.stages.prepare_gemm(x, weights, config=config)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
class TestOnHopper:
    @pytest.mark.parametrize("max_sms", [None, 2, 7])
    @pytest.mark.parametrize(("n", "k"), [(264, 64), (1024, 1056)])
    def test_ragged_rows(self, n, k, max_sms):
        x = random_tokens(sum(ROWS) + 5, k, format="bf16", device="cuda")
        w = random_weights(len(ROWS), n, k, format="bf16", device="cuda")
        with Guards("cuda") as guards:
            out = guards.empty((len(x), n), torch.bfloat16)
            got = nm.grouped_gemm(x, w, ROWS, out=out, config=PAIRED, max_sms=max_sms)
        assert_rows_close(got, oracle.grouped_gemm(x, w, ROWS), GEMM_BOUND)
        assert_same_bits(got, nm.grouped_gemm(x, w, ROWS, config=ALONE))

    @pytest.mark.parametrize("format", ["fp16", "fp8_row"])
    @pytest.mark.parametrize("tokens", [1, 481])
    def test_dense_and_gated(self, format, tokens):
        x = random_tokens(tokens, 640, format=format, device="cuda")
        gate, up = (random_weights(3, 512, 640, format=format, device="cuda") for _ in range(2))
        options = {"gate": gate, "activation": "swiglu", "fast_accum": format == "fp8_row"}
        got, want = (nm.gemm(x, up, config=config, **options) for config in (PAIRED, ALONE))
        assert want.isfinite().all()
        assert_same_bits(got, want)

    def test_layers_that_follow_each_other_hand_their_rows_over(self):
        layer = Layer("cuda", BF16, experts=16, hidden=1024, intermediate=512, top_k=4)
        calls = [(layer.tokens(n), skewed_logits(n, 16, "cuda")) for n in (3000, 600, 1)]
        wanted = [layer.check(*call, config=f"{ALONE}+{ALONE}") for call in calls]
        for config in (f"{PAIRED}+{PAIRED}", f"{PAIRED}+{ALONE}", f"{ALONE}+{PAIRED}"):
            results = [layer.moe(*call, config=config) for call in calls * 30]
            for got, want in zip(results, wanted * 30, strict=True):
                assert_same_bits(got, want)
