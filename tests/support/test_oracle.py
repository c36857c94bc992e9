"""The oracle against worked examples, and the checks against results known to be wrong."""

import pytest
import torch

import oracle
from checks import Guards, assert_rows_close, assert_same_bits


def test_checks_name_the_wrong_rows_and_columns():
    want = torch.randn(8, 64)
    got = want.clone()
    got[2:4, 16:24] = torch.nan
    for check in (lambda: assert_rows_close(got, want, 1e-2), lambda: assert_same_bits(got, want)):
        with pytest.raises(AssertionError, match=r"rows 2 of 8: 2-3\nwrong columns 8 of 64: 16-23"):
            check()
    with pytest.raises(AssertionError, match=r"about 1\.02 times"):
        assert_rows_close(want * 1.02, want, 1e-2)
    with pytest.raises(AssertionError, match="wrong rows"):
        assert_rows_close(want * 1e-9, want * 0, 1e-2)


def test_guards_catch_a_stray_write():
    with pytest.raises(AssertionError, match="written after output"), Guards("cpu") as guards:
        guards.empty((4,), torch.float32).as_strided((5,), (1,)).zero_()


@pytest.mark.parametrize(
    ("format", "global_scale", "codes", "decoded"),
    [
        ("fp8", None, "4eeb737e", [0.1015625, -1.276786, 2.553571, 6.5]),
        ("fp8_group", None, "4eeb737e", [0.1015625, -1.276786, 2.553571, 6.5]),
        ("nvfp4", 10 / 2688, "a074", [0, -1.0714, 2.1429, 6.4286]),
        ("mxfp4", None, "9053", [0, -1, 3, 6]),
        ("int4", None, "f073", [0, -0.9296875, 2.7890625, 6.5078125]),
    ],
)
def test_oracle_quantises_the_worked_example(format, global_scale, codes, decoded):
    x = torch.zeros(1, 128)
    x[0, :4] = torch.tensor([0.1, -1.3, 2.6, 6.5])
    q = oracle.quantize(x, format, global_scale)
    assert bytes(q.data.view(torch.uint8)[0].tolist()).hex().startswith(codes)
    assert oracle.values(q)[0, :4].tolist() == pytest.approx(decoded, abs=1e-4)


def test_oracle_rounds_to_e4m3_as_pytorch_does():
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float()
    x = x[x.abs() <= 448][None]
    assert_same_bits(oracle.quantize(x, "fp8", 1.0).data, x.to(torch.float8_e4m3fn))


def test_oracle_routes_the_worked_example():
    logits = torch.tensor([[1, 2, 2, -1, 0, 3, -2, 0.5]])
    grouped = {"bias": torch.eye(8)[0] * 0.3, "groups": 4, "top_groups": 2, "scale": 2.5}
    for method, options, want_ids, want_weights in [
        ("softmax", {}, [5, 1], [0.4931, 0.1814]),
        ("renormalize", {}, [5, 1], [0.7311, 0.2689]),
        ("deepseek_v3", grouped, [0, 5], [1.0855, 1.4145]),
    ]:
        ids, weights = oracle.route(logits, method, 2, **options)
        assert ids.tolist() == [want_ids]
        assert weights[0].tolist() == pytest.approx(want_weights, abs=1e-4)


def test_oracle_activates_the_worked_example():
    got = oracle.activate("swiglu", torch.tensor([1.0, 9]), torch.tensor([2.0, -8]), 1.702, 1, 7)
    assert got.tolist() == pytest.approx([2.53739, -41.9997], abs=1e-4)
