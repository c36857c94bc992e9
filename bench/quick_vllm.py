"""Shortens vLLM's start in forked processes, in ways that change no step of greedy decoding."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

_CACHES = "VLLM_CACHE_ROOT TRITON_CACHE_DIR TORCHINDUCTOR_CACHE_DIR HUMMING_CACHE_DIR"


def import_before_forking() -> None:
    os.environ["VLLM_NO_USAGE_STATS"], os.environ["VLLM_HOST_IP"] = "1", "127.0.0.1"
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ["VLLM_DEEP_GEMM_WARMUP"] = "skip"  # the untimed first steps compile what is needed
    for name in ("vllm.entrypoints.llm", "vllm.v1.worker.gpu_worker", "torch._inductor.compile_fx"):
        import_module(name)
    gc.freeze()


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Tracing a model makes millions of objects, and little garbage."""
    usual = gc.get_threshold()
    gc.set_threshold(100_000)
    yield
    gc.set_threshold(*usual)


def set_up_fork(caches: Path) -> None:
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform

    for name in (*_CACHES.split(), "NARROWMM_CACHE_DIR"):
        os.environ[name] = str(caches / name.lower())
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import it all again
    if current_platform.is_cuda():
        from vllm.compilation import compiler_interface
        from vllm.v1.sample.ops import topk_topp_triton as sampler

        # The sampler for top-k and top-p takes a minute to compile.
        sampler.is_supported, sampler.register_warmups = lambda size: False, lambda: None
        # vLLM would keep one of Inductor's caches for each count of layers.
        compiler_interface.initialize_inductor_cache = lambda folder: None
