"""What models put round their routed experts, against plain PyTorch in FP64."""

import copy

import pytest
import torch
from torch.nn.functional import rms_norm, silu, softplus

import narrowmm as nm
from checks import LAYER_BOUND, assert_rows_close, assert_same_bits

E, H, LATENT, T = 4, 128, 64, 5


def randn(*shape, device="cpu"):
    return (torch.randn(shape, device=device) * shape[-1] ** -0.5).bfloat16()


def experts(count, hidden, width, device="cpu"):
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    return [randn(count, *shape, device=device) for shape in shapes]


def outputs(x, gate, up, down):
    """[T, experts, H]"""
    gate, up = (torch.einsum("th,eih->tei", x.double(), w.double()) for w in (gate, up))
    return torch.einsum("tei,ehi->teh", silu(gate) * up, down.double())


def weighted(x, matrices, ids, weights):
    gains = weights.new_zeros(len(x), E).scatter_add(1, ids, weights)
    return (outputs(x, *matrices) * gains[..., None]).sum(1)


def best_two(x, router):
    logits, ids = (x.double() @ router.double().T).topk(2)
    return ids, logits.softmax(-1)


def norm(width, device):
    module = torch.nn.RMSNorm(width, eps=1e-3, device=device).requires_grad_(False)
    module.weight.uniform_(0.5, 1.5)
    return module


ROUTING = nm.Routing("renormalize", top_k=2)


@pytest.mark.parametrize("gated", [False, True])
def test_a_shared_expert_of_its_own_width_and_format(gated, device):
    x, router, gate = (11 * randn(n, H, device=device) for n in (T, E, 1))
    router, gate = router / 11, gate / 11
    routed, scale = experts(E, H, 32, device), torch.rand(E, device=device) + 0.5
    wide = [nm.quantize(w, "int4") for w in experts(1, H, 96, device)]
    gating = {"router": gate, "routing": nm.Routing("sigmoid", top_k=1)} if gated else {}
    options = {"shared": nm.MoE(*wide, **gating), "expert_scale": scale, "output_scale": 2.5}
    layer = nm.MoE(*routed, router=router, routing=ROUTING, **options)
    ids, weights = best_two(x, router)
    shared = outputs(x, *(w.dequantize() for w in wide))[:, 0]
    want = weighted(x, routed, ids, 2.5 * weights * scale[ids])
    want += shared * ((x.double() @ gate.double().T).sigmoid() if gated else 1)
    layer.warmup(T)
    assert_rows_close(layer(x), want, LAYER_BOUND)
    assert_same_bits(copy.deepcopy(layer)(x), layer(x))

    padding, chosen = torch.arange(T, device=device) == 1, torch.empty_like(ids, dtype=torch.int32)
    assert_same_bits(
        layer(x, padding=padding, chosen_ids=chosen), layer(x).masked_fill(padding[:, None], 0)
    )
    assert chosen.tolist() == ids.masked_fill(padding[:, None], -1).tolist()


@pytest.mark.parametrize("router_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("normalized", [False, True])
def test_latent_projections(router_dtype, normalized, device):
    x, router = 11 * randn(T, H, device=device), randn(E, H, device=device).to(router_dtype)
    first, last = randn(LATENT, H, device=device), randn(H, LATENT, device=device)
    routed, shared = experts(E, LATENT, 32, device), experts(1, H, 32, device)
    middle = norm(LATENT, device) if normalized else None
    parts = {"latent_in": nm.Linear(first), "latent_out": nm.Linear(last), "latent_norm": middle}
    layer = nm.MoE(*routed, router=router, routing=ROUTING, shared=nm.MoE(*shared), **parts)
    want = weighted(x.double() @ first.double().T, routed, *best_two(x, router))
    if normalized:
        want = rms_norm(want, [LATENT], middle.weight.double(), 1e-3)
    want = want @ last.double().T + outputs(x, *shared)[:, 0]
    layer.warmup(T)
    with torch.autocast(device, torch.bfloat16):
        assert_rows_close(layer(x), want, LAYER_BOUND)
    blank = copy.deepcopy(layer).to("meta").to_empty(device=device)
    blank.load_state_dict(layer.state_dict())
    assert_same_bits(blank(x), layer(x))


def test_a_norm_before_the_router(device):
    x, router, before = 40 * randn(T, H, device=device), randn(E, H, device=device), norm(H, device)
    routed = experts(E, H, 32, device)
    layer = nm.MoE(*routed, router=router, routing=ROUTING, router_norm=before)
    assert_rows_close(
        layer(x), weighted(x, routed, *best_two(before(x.float()).bfloat16(), router)), LAYER_BOUND
    )


def test_a_table_of_token_ids_chooses_the_experts(device):
    x, router, routed = (
        11 * randn(T, H, device=device),
        randn(E, H, device=device),
        experts(E, H, 32, device),
    )
    table = torch.tensor([[0, 3], [2, 1], [1, 1]], device=device)
    token_ids = torch.tensor([2, 0, 1, 1, 3], device=device)
    routing = nm.Routing("sqrtsoftplus", top_k=2, scale=1.5)
    layer = nm.MoE(*routed, router=router, routing=routing, token_experts=table)
    ids = table[token_ids[:-1]]
    scores = softplus(x.double() @ router.double().T).sqrt()[:-1].gather(1, ids)
    y = layer(x, token_ids=token_ids)
    assert_rows_close(
        y[:-1], weighted(x[:-1], routed, ids, 1.5 * scores / scores.sum(1, True)), LAYER_BOUND
    )
    assert not y[-1].any()
    with pytest.raises(ValueError, match="token_ids is missing"):
        layer(x)
    with pytest.raises(ValueError, match="depend on experts that are not chosen"):
        nm.MoE(*routed, routing=nm.Routing("softmax", top_k=2), token_experts=table)


def test_fp16_holds_no_sum_but_the_last(device):
    def expert(down):
        """Gives 2048 * down for the first unit vector."""
        weights = torch.zeros(3, 1, H, H, dtype=torch.float16, device=device)
        weights[:, 0, 0, 0] = torch.tensor([32.0, 64.0, down])
        return weights.unbind()

    eye = torch.eye(H, dtype=torch.float16, device=device)
    chosen = {"ids": torch.zeros(1, 1, dtype=torch.int32, device=device), "weights": eye[:1, :1]}
    layer = nm.MoE(*expert(48), shared=nm.MoE(*expert(-40)))
    assert layer(eye[:1], **chosen)[0, 0].item() == 16384
    last = nm.Linear(eye / 4, torch.full((H,), 16.0, device=device))
    layer = nm.MoE(*expert(48), latent_in=nm.Linear(eye), latent_out=last)
    assert layer(eye[:1], **chosen)[0, :2].tolist() == [24592, 16]
    # A latent token of 2^17 meets gate and up weights that are 2^17 times smaller.
    gate, up, down = expert(4)
    parts = {"latent_in": nm.Linear(512 * eye), "latent_out": nm.Linear(eye)}
    layer = nm.MoE(gate / 512 / 256, up / 512 / 256, down, **parts)
    assert layer(256 * eye[:1], **chosen)[0, 0].item() == 8192


def test_small_latent_values_do_not_vanish_in_fp16(device):
    matrices = [w.half() for w in experts(E, LATENT, 128, device)]
    first, last = randn(LATENT, H, device=device) / 2**10, randn(H, LATENT, device=device) * 2**16
    first, last, x = first.half(), last.half(), randn(T, H, device=device).half()
    ids, weights = best_two(x, randn(E, H, device=device))
    layer = nm.MoE(*matrices, latent_in=nm.Linear(first), latent_out=nm.Linear(last))
    expected = weighted(x.double() @ first.double().T, matrices, ids, weights) @ last.double().T
    assert_rows_close(layer(x, ids=ids, weights=weights.float()), expected, LAYER_BOUND)


def test_a_call_of_several_steps_checks_its_out():
    x, out = randn(T, H), torch.zeros(T, H)
    parts = {"routing": ROUTING, "shared": nm.MoE(*experts(1, H, 32))}
    layer = nm.MoE(*experts(E, H, 32), router=randn(E, H), **parts)
    linear = nm.Linear(nm.quantize(randn(H, H), "fp8"), act_format="fp8")
    with pytest.raises(ValueError, match="out overlaps logits"):
        layer(x, out[:, :E], out=out)
    with pytest.raises(ValueError, match="out overlaps router"):
        nm.MoE(*experts(E, H, 32), router=out[:E], **parts)(x, out=out)
    with pytest.raises(ValueError, match="out overlaps x"):
        linear(x, out=x)
    for module in (layer, linear):
        for uneven in (out[:1].expand(2, 2, H), torch.zeros(2, 3, H)[:, :2]):
            with pytest.raises(ValueError, match="evenly spaced"):
                module(x[:4].view(2, 2, H), out=uneven)
        assert_same_bits(module(x, out=randn(T, H + 8)[:, :H]), module(x))
    assert_same_bits(layer(x), layer(x, out=x))


def test_parts_that_do_not_fit_are_refused():
    routed, square = experts(E, H, 32), nm.Linear(randn(H, H))
    for options, message in [
        ({"latent_in": square}, "latent_in has no effect without latent_out"),
        ({"latent_in": nm.Linear(randn(LATENT, H)), "latent_out": square}, "latent_in has shape"),
        ({"shared": nm.MoE(*routed)}, "shared has 4 experts"),
        ({"router_norm": norm(H, "cpu")}, "router_norm has no effect without router"),
    ]:
        with pytest.raises(ValueError, match=message):
            nm.MoE(*routed, **options)
