"""What holds for every argument, because one walk of the options table sees them all."""

import pytest
import torch

import narrowmm as nm
import oracle
from checks import assert_rows_close, assert_same_bits
from narrowmm import stages
from narrowmm._native.library import OPTIONS

E, H, I, T = 4, 128, 64, 64  # noqa: E741
FAR = [2**32, 2**32 + 1, 2**63 - 1, -(2**32) + 1]


def random(*shape, device):
    return torch.randn(shape, device=device).bfloat16()


def inside(out, dtype, *shape):
    """Zeros that are a view of `out`."""
    return out.view(-1).view(dtype)[: torch.Size(shape).numel()].view(shape)


@pytest.mark.parametrize("far", FAR)
def test_a_64_bit_route_out_of_range_reads_zeros(device, far):
    x, w = random(4, H, device=device), random(1, I, H, device=device)
    for _ in range(2):
        got = nm.grouped_gemm(x, w, [2], route=torch.tensor([far, 1], device=device))
        assert got[0].count_nonzero() == 0
        assert_rows_close(got[1:], oracle.gemm(x[1:2], w[0]), 5e-3)


def test_64_bit_row_counts_are_clamped_to_the_buffer(device):
    x, w = random(6, H, device=device), random(2, I, H, device=device)
    for counts, batch in (([2**32, 1], 0), ([-(2**32) + 1, 2**32 + 1], 1)):
        got = nm.grouped_gemm(x, w, torch.tensor(counts, device=device))
        assert_rows_close(got, oracle.gemm(x, w[batch]), 5e-3)


@pytest.mark.parametrize("far", FAR)
def test_a_64_bit_table_entry_out_of_range_contributes_nothing(device, far):
    x, up, down = (random(*shape, device=device) for shape in ((3, H), (2, I, H), (2, H, I)))
    ids, weights = torch.tensor([[0, 1]] * 3, device=device), torch.ones(3, 2, device=device)

    def layer(entry):
        table = torch.tensor([entry, 1], device=device)
        return nm.fused_moe(x, up, up, down, ids=ids, weights=weights, expert_map=table)

    assert_same_bits(layer(far), layer(-1))
    assert_same_bits(stages.finalize(x, torch.tensor([[far, 2]], device=device)), x[2:])


GEMM_INPUTS = {
    "bias": (torch.float32, I),
    "channel_scale": (torch.float32, E, I),
    "token_scale": (torch.float32, T),
    "output_scale": (torch.float32, E),
    "rows": (torch.int32, E),
    "route": (torch.int32, T),
}


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize("name", GEMM_INPUTS)
def test_no_input_of_a_gemm_may_lie_in_out(device, name, converted):
    x, w, out = random(T, H, device=device), random(E, I, H, device=device), torch.zeros(T, I)
    out, (dtype, *shape) = out.to(device), GEMM_INPUTS[name]
    if converted:
        dtype = torch.int64 if dtype == torch.int32 else torch.float16
    with pytest.raises(ValueError, match=f"out overlaps {name}"):
        nm.grouped_gemm(x, w, **{"rows": [1] * E, name: inside(out, dtype, *shape)}, out=out)


def test_no_scale_of_a_gemm_may_lie_in_out(device):
    out = torch.zeros(T, I, device=device)
    x, w = (nm.quantize(random(rows, H, device=device), "fp8_row") for rows in (T, I))
    with pytest.raises(ValueError, match="out overlaps x"):
        nm.gemm(nm.QTensor("fp8_row", x.data, inside(out, torch.float32, T, 1)), w, out=out)
    with pytest.raises(ValueError, match="out overlaps w"):
        in_out = nm.QTensor("fp8", w.data, None, inside(out, torch.float32))
        nm.gemm(random(T, H, device=device), in_out, out=out)
    with pytest.raises(ValueError, match="out overlaps limit"):
        activation = nm.Activation(limit=inside(out, torch.float32, 1))
        nm.gemm(x, w, gate=w, activation=activation, out=out)


LAYER_INPUTS = {
    "expert_map": (torch.int32, E),
    "down_bias": (torch.float32, E, H),
    "expert_scale": (torch.float32, E),
    "input_scale": (torch.float32, 1),
    "intermediate_scale": (torch.float32, E),
    "padding": (torch.uint8, T),
    "chosen_ids": (torch.int32, T, 2),
    "up_addend": (torch.bfloat16, 2 * T, I),
}


@pytest.mark.parametrize("written", ["out", "workspace"])
@pytest.mark.parametrize("name", LAYER_INPUTS)
def test_no_argument_of_a_layer_may_lie_in_what_it_writes(device, name, written):
    up, down = (nm.quantize(random(E, *size, device=device), "fp8") for size in ((I, H), (H, I)))
    memory = torch.zeros((T, H) if written == "out" else (2**20,), device=device)
    memory.view(torch.float32).fill_(1)  # scales that are refused for no other reason
    options = {name: inside(memory, *LAYER_INPUTS[name]), written: memory}
    with pytest.raises(ValueError, match=f"{written} overlaps {name}|{name} overlaps {written}"):
        nm.fused_moe(
            random(T, H, device=device),
            *(up, up, down),
            torch.randn(T, E, device=device),
            routing=nm.Routing("softmax", top_k=2),
            act_format="fp8",
            **options,
        )


def test_no_input_of_the_sum_may_lie_in_out(device):
    rows, out = random(T, H, device=device), torch.zeros(T, H, device=device)
    slots = torch.zeros(T, 2, dtype=torch.int32, device=device)
    with pytest.raises(ValueError, match="out overlaps slot_to_row"):
        stages.finalize(rows, inside(out, torch.int32, T, 2), out=out)
    with pytest.raises(ValueError, match="out overlaps weights"):
        stages.finalize(rows, slots, inside(out, torch.float32, T, 2), out=out)


def test_an_input_with_gaps_may_not_lie_in_out(device):
    x, w = random(T, H, device=device), random(2, I, H, device=device)
    buffer = torch.zeros(T, 2 * I, device=device)
    for out in (buffer[:, :I], buffer.view(-1, I)[:T]):
        with pytest.raises(ValueError, match="out overlaps rows"):
            nm.grouped_gemm(x, w, out.view(torch.int32)[:2, 0], out=out)
        with pytest.raises(ValueError, match="out overlaps bias"):
            nm.gemm(x, w[0], bias=out.view(torch.bfloat16)[1, ::2], out=out)


def test_columns_beside_out_are_no_overlap(device):
    buffer = torch.randn(T, I + 1, device=device)
    x, w = random(T, H, device=device), random(I, H, device=device)
    want = nm.gemm(x, w, token_scale=buffer[:, I].clone(), out_dtype=torch.float32)
    assert_same_bits(nm.gemm(x, w, token_scale=buffer[:, I], out=buffer[:, :I]), want)


def test_internal_arguments_are_no_options():
    x = random(2, H, device="cpu")
    assert OPTIONS["gemm"]["alpha"].scope == "internal"
    with pytest.raises(TypeError, match="no option 'alpha'"):
        nm.gemm(x, x, alpha=2.0)
