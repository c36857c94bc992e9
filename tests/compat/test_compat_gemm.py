"""The FP4 ops, their runners and mm_fp4."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import oracle
from checks import GEMM_BOUND, Guards, assert_rows_close, assert_same_bits, capture
from narrowmm import autotune, compat
from narrowmm.compat import flashinfer, trtllm
from tuning_files import file  # noqa: F401
from upstream import fp4_operand, shuffle, tile_scales


class Product:
    """`arguments` are those of fp4_gemm, or with `batches` of fp4_bmm."""

    def __init__(self, device, format="nvfp4", m=9, n=160, k=160, batches=None):
        self.x, mat1, scales1 = fp4_operand(format, batches or 1, m, k, device)
        self.w, mat2, scales2 = fp4_operand(format, batches or 1, n, k, device)
        if batches is None:
            mat1, mat2 = mat1[0], mat2[0]
        self.scale = torch.tensor([0.03], device=device)
        self.arguments = [mat1, mat2, scales1.flatten(), scales2.flatten(), self.scale]
        self.arguments.append(format == "mxfp4")
        self.op = torch.ops.narrowmm.fp4_bmm if batches else torch.ops.narrowmm.fp4_gemm

    def check(self, got, dtype):
        assert got.dtype == dtype
        want = oracle.gemm(self.x, self.w) * self.scale.double()
        shape = (*self.arguments[0].shape[:-1], want.shape[-1])
        assert_rows_close(got, want.view(shape), GEMM_BOUND)


@pytest.mark.parametrize("batches", [None, 1, 3])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
def test_ops(format, batches, device):
    product = Product(device, format, batches=batches)
    product.check(product.op(*product.arguments), torch.float16)
    mat1, mat2, scales1, scales2, *rest = product.arguments
    prepared = compat.prepare(mat2, scales2, format=format, shuffled=False)
    function = trtllm.fp4_bmm if batches else trtllm.fp4_gemm
    product.check(function(*product.arguments), torch.float16)
    product.check(function(mat1, prepared, scales1, None, *rest), torch.float16)


@pytest.mark.parametrize(
    ("m", "dtype"), [(0, torch.float16), (1, torch.float32), (200, torch.bfloat16)]
)
def test_row_counts_and_output_types(m, dtype, device):
    product = Product(device, m=max(m, 1))
    if m == 0:
        for index in (0, 2):
            product.arguments[index] = product.arguments[index][:0]
        assert product.op(*product.arguments, dtype).shape == (0, 160)
    else:
        with torch.inference_mode():
            product.check(product.op(*product.arguments, out_dtype=dtype), dtype)


@pytest.mark.parametrize("batches", [None, 2])
def test_ops_pass_opcheck_and_compile(batches, device):
    product = Product(device, batches=batches)
    torch.library.opcheck(product.op.default, product.arguments)
    compiled = torch.compile(lambda *a: product.op(*a), fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(*product.arguments), product.op(*product.arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("batches", [None, 2])
def test_graph_replays_with_new_weights(batches):
    product, other = (Product("cuda", batches=batches) for _ in range(2))
    product.op(*product.arguments)
    graph, result = capture(lambda: product.op(*product.arguments))
    for tensor, source in zip(product.arguments[:4], other.arguments, strict=False):
        tensor.copy_(source)
    graph.replay()
    other.check(result, torch.float16)


@pytest.mark.parametrize(
    ("index", "name", "change"),
    [
        (0, "mat1", lambda x: x.float()),
        (0, "mat1", lambda x: x[None]),
        (1, "mat2", lambda w: w[:, :-8]),
        (2, "mat1Scale", lambda scales: scales[:-1]),
        (3, "mat2Scale", lambda scales: scales.float()),
        (4, "globalScale", lambda scale: scale.repeat(2)),
        (4, "globalScale", lambda scale: scale.double()),
        (5, "mat1Scale", lambda _: True),
    ],
)
def test_a_bad_argument_is_refused_by_name(index, name, change):
    product = Product("cpu")
    product.arguments[index] = change(product.arguments[index])
    with pytest.raises(ValueError, match=name):
        product.op(*product.arguments)
    with pytest.raises((ValueError, TypeError), match=name):
        trtllm.FP4GemmRunner(torch.float16).run_gemm(*product.arguments, 0)


def test_an_unknown_output_type_is_refused():
    product = Product("cpu")
    with pytest.raises(ValueError, match="out_dtype"):
        product.op(*product.arguments, torch.int8)
    with pytest.raises(TypeError, match="dtype"):
        trtllm.FP4GemmRunner.get_instance(torch.int8)


@pytest.mark.parametrize(
    ("format", "backend", "tile_rows"),
    [("nvfp4", "auto", 128), ("mxfp4", "cudnn", 128), ("nvfp4", "trtllm", 8)],
)
def test_mm_fp4(format, backend, tile_rows, device):
    product = Product(device, format)
    shuffled = backend == "trtllm"
    b, b_scales = (shuffle(part, 32) if shuffled else part for part in product.w[1:3])
    b, b_scales = b[0], tile_scales(b_scales)[0]
    a, a_scales = product.x.data[0], tile_scales(product.x.scales, tile_rows)[0]
    prepared = compat.prepare(b, b_scales, format=format, shuffled=shuffled)
    options = {"backend": backend, "use_8x4_sf_layout": tile_rows == 8}
    options |= {"use_nvfp4": format == "nvfp4", "block_size": 16 if format == "nvfp4" else 32}

    def run(weights, scales, **more):
        return flashinfer.mm_fp4(a, weights, a_scales, scales, product.scale[0], **options, **more)

    product.check(run(b.T, b_scales.T), torch.bfloat16)
    with Guards(device) as guards:
        out = guards.empty((9, 160), torch.float16)
        assert run(prepared, None, out_dtype=torch.float16, out=out, enable_pdl=False) is out
        product.check(out, torch.float16)
    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, backend="aot_eager")
    assert_same_bits(compiled(b.T, b_scales.T), run(b.T, b_scales.T))


def test_mm_fp4_refuses_by_name():
    a, b, a_scales, b_scales, *_ = Product("cpu").arguments
    good = {"a": a, "b": b.T, "a_descale": a_scales, "b_descale": b_scales}
    for change in (
        {"b": b.T.contiguous()},
        {"block_size": 32},
        {"backend": "cublas"},
        {"alpha": torch.ones(2)},
        {"b_descale": b_scales[4:]},
    ):
        with pytest.raises(ValueError, match=f": {next(iter(change))} "):
            flashinfer.mm_fp4(**good | change)


def test_runners_are_shared_per_class_and_type():
    with ThreadPoolExecutor(4) as pool:
        [runner] = set(pool.map(trtllm.FP4GemmRunner.get_instance, [torch.float16] * 8))
    assert runner is not trtllm.FP4GemmRunner.get_instance(torch.bfloat16)
    assert isinstance(trtllm.FP4BmmRunner.get_instance(torch.float16), trtllm.FP4BmmRunner)


def test_runner_buckets(monkeypatch):
    runner, tuned = trtllm.FP4GemmRunner(torch.float16), []

    def tune(m, n, k, b):
        tuned.append((m, n))
        return f"best for {m}, {n}"

    monkeypatch.setattr(runner, "_tune", tune)
    runner.run_profile(160, 160, [128, 16])
    for buckets in ([], [32, 0], [32, -1]):
        with pytest.raises(ValueError, match="buckets"):
            runner.run_profile(160, 160, buckets)
    small, large = (runner.get_best_config_id(m, 160, 160) for m in (16, 128))
    assert small != large
    ids = [runner.get_best_config_id(m, 160, 160) for m in (1, 127, 5000)]
    assert ids == [small, small, large]

    runner.run_profile(160, 160, [16, 64])
    runner.run_profile(32, 160, [8])
    assert tuned == [(128, 160), (16, 160), (64, 160), (8, 32)]
    assert runner.get_best_config_id(127, 160, 160) not in (small, large)
    assert runner.get_best_config_id(8, 160, 160) == small
    with pytest.raises(ValueError, match="not profiled"):
        runner.get_best_config_id(16, 64, 160)

    product = Product("cpu")
    product.check(runner.run_gemm(*product.arguments, small), torch.float16)
    for index in (-1, 5):
        with pytest.raises(ValueError, match="configIdx"):
            runner.run_gemm(*product.arguments, index)


@pytest.mark.slow
@pytest.mark.parametrize("batches", [None, 2])
def test_a_profiled_config_runs_any_row_count(batches, device, file):  # noqa: F811
    with autotune(file=file):
        pass  # keeps the winners out of the user's own file
    runner = (trtllm.FP4BmmRunner if batches else trtllm.FP4GemmRunner)(torch.float16)
    shape = (160, 160, batches) if batches else (160, 160)
    runner.run_profile(*shape, [8])
    assert (runner.get_best_config_id(8, *shape) != 0) == torch.cuda.is_available()
    for m, format in ((3, "nvfp4"), (17, "nvfp4"), (8, "mxfp4")):
        product = Product(device, format, m, batches=batches)
        run = runner.run_bmm if batches else runner.run_gemm
        product.check(run(*product.arguments, runner.get_best_config_id(m, *shape)), torch.float16)


def test_mm_fp4_takes_an_alpha_for_each_row_and_batch_invariance(device):
    product = Product(device)
    a, b, a_scales, b_scales, *_ = product.arguments
    alpha = torch.linspace(0.5, 2, len(a), device=device)
    got = flashinfer.mm_fp4(a, b.T, a_scales, b_scales, alpha, batch_invariant=True)
    assert_rows_close(got, oracle.gemm(product.x, product.w)[0] * alpha[:, None], GEMM_BOUND)
    first = flashinfer.mm_fp4(a[:2], b.T, a_scales, b_scales, alpha[:2], batch_invariant=True)
    assert_same_bits(first, got[:2])
    with pytest.raises(ValueError, match="alpha"):
        flashinfer.mm_fp4(a, b.T, a_scales, b_scales, alpha[:2])
