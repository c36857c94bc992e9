"""TensorRT-LLM's FP4 runner classes, on narrowmm's autotuner."""

import threading
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from narrowmm import stages
from narrowmm._functions.gemm import gemm
from narrowmm._native.checks import check_int
from narrowmm._native.formats import check_size, float_format, round_up
from narrowmm._native.tuning import autotune
from narrowmm.compat._gemm import fp4_operands
from narrowmm.compat._weights import Weights

_ONE_IN_E4M3 = 0x38
_Shape = tuple[int, int, int]  # n, k, b


class _Runner:
    _dims: ClassVar[int]
    _instances: ClassVar[dict[tuple[type, torch.dtype], Any]] = {}
    _instances_lock = threading.Lock()

    def __init__(self, dtype: torch.dtype) -> None:
        float_format(type(self).__name__, "dtype", dtype)
        self._dtype = dtype
        self._profile_lock = threading.Lock()
        # Readers take no lock: ids only grow, and a shape's buckets are replaced whole.
        self._configs: list[str | None] = [None]  # by id; 0 leaves the choice to the library
        self._best: dict[_Shape, dict[int, int]] = {}
        self._valid: dict[tuple[Any, ...], list[str]] = {}

    @classmethod
    def get_instance(cls, dtype: torch.dtype) -> Self:
        """The one runner for this output type: FP16, BF16 or FP32."""
        with cls._instances_lock:
            if (cls, dtype) not in cls._instances:
                cls._instances[cls, dtype] = cls(dtype)
            return cls._instances[cls, dtype]

    def _profile(self, shape: _Shape, buckets: Sequence[int]) -> None:
        for name, size in zip("nkb", shape, strict=True):
            check_int("run_profile", name, size, 1)
        if shape[1] % 32:
            raise ValueError(f"run_profile: k is {shape[1]}, expected a multiple of 32")
        if len(buckets) == 0:
            raise ValueError("run_profile: buckets is empty, expected at least one M")
        for m in buckets:
            check_int("run_profile", "an M in buckets", m, 1)
        for name, rows in (("[b, n, k]", shape[0]), ("[b, an M in buckets, k]", max(buckets))):
            check_size("run_profile", name, (shape[2], rows, shape[1]))
        with self._profile_lock:
            for m in buckets:
                known = self._best.get(shape, {})
                if m not in known:
                    config = self._tune(m, *shape)
                    if config not in self._configs:
                        self._configs.append(config)
                    self._best[shape] = known | {m: self._configs.index(config)}

    def _tune(self, m: int, n: int, k: int, b: int) -> str | None:
        """Times NVFP4 on the current GPU. The CPU backend has nothing to choose."""
        if not torch.cuda.is_available():
            return None
        batches = (b,) if self._dims == 3 else ()
        generator = torch.Generator("cuda")
        codes, scales = [], []
        for rows in (m, n):
            empty = torch.empty((*batches, rows, k // 2), dtype=torch.uint8, device="cuda")
            codes.append(empty.random_(generator=generator))
            count = b * round_up(rows, 128) * round_up(k // 16, 4)
            scales.append(empty.new_full((count,), _ONE_IN_E4M3))
        with autotune(progress=False) as results:
            tensors = (codes[0], codes[1], scales[0], scales[1])
            self._run("run_profile", tensors, empty.new_ones(1, dtype=torch.float32), False, 0)
        if not results:
            raise RuntimeError(
                f"run_profile: no config could be timed for m = {m}, n = {n}, k = {k}"
            )
        return results[0].config

    def _best_id(self, m: int, shape: _Shape) -> int:
        check_int("get_best_config_id", "m", m, 0)
        buckets = self._best.get(shape)
        if buckets is None:
            raise ValueError(
                f"get_best_config_id: n = {shape[0]}, k = {shape[1]} and b = {shape[2]} are not "
                "profiled: call run_profile first"
            )
        return buckets[max((bucket for bucket in buckets if bucket <= m), default=min(buckets))]

    def _run(
        self, function: str, tensors: tuple[Any, Any, Any, Any], scale: Tensor, mx: bool, index: int
    ) -> Tensor:
        if index not in range(len(self._configs)):
            raise ValueError(
                f"{function}: configIdx is {index!r}, expected 0 or an id from this runner's "
                "get_best_config_id"
            )
        x, w = fp4_operands(function, tensors, scale, mx, self._dims)
        options: Any = {"output_scale": scale, "out_dtype": self._dtype}
        config = self._configs[index]
        # A bucket's winner need not suit every M, format or device. A traced call leaves the choice
        # to the library, which has the same winners.
        if config is not None and not torch.compiler.is_compiling():
            key = (x.shape, w._spec, x.device)
            if key not in self._valid:
                self._valid[key] = stages.gemm_configs(x, w, **options)
            if config in self._valid[key]:
                options["config"] = config
        return gemm(x, w, **options)


class FP4GemmRunner(_Runner):
    """fp4_gemm with a config chosen by profiling. Thread-safe."""

    _dims = 2

    def run_profile(self, n: int, k: int, buckets: Sequence[int]) -> None:
        """Finds the fastest config for each M in `buckets` that is not yet profiled."""
        self._profile((n, k, 1), buckets)

    def get_best_config_id(self, m: int, n: int, k: int) -> int:
        """That of the largest bucket up to `m`, or else of the smallest."""
        return self._best_id(m, (n, k, 1))

    def run_gemm(
        self,
        mat1: Tensor,
        mat2: Weights,
        mat1Scale: Tensor,
        mat2Scale: Tensor | None,
        globalScale: Tensor,
        sfUseUE8M0: bool,
        configIdx: int,
    ) -> Tensor:
        tensors = (mat1, mat2, mat1Scale, mat2Scale)
        return self._run("run_gemm", tensors, globalScale, sfUseUE8M0, configIdx)


class FP4BmmRunner(_Runner):
    """FP4GemmRunner for fp4_bmm, with b batches."""

    _dims = 3

    def run_profile(self, n: int, k: int, b: int, buckets: Sequence[int]) -> None:
        self._profile((n, k, b), buckets)

    def get_best_config_id(self, m: int, n: int, k: int, b: int) -> int:
        return self._best_id(m, (n, k, b))

    def run_bmm(
        self,
        mat1: Tensor,
        mat2: Weights,
        mat1Scale: Tensor,
        mat2Scale: Tensor | None,
        globalScale: Tensor,
        sfUseUE8M0: bool,
        configIdx: int,
    ) -> Tensor:
        tensors = (mat1, mat2, mat1Scale, mat2Scale)
        return self._run("run_bmm", tensors, globalScale, sfUseUE8M0, configIdx)
