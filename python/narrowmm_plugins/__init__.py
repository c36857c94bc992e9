"""The entry points that serving engines call.

An engine calls every installed plug-in in every process, whether or not it is wanted. These lie
outside narrowmm so that nothing of it is imported until a flag asks for it.
"""

import functools
from typing import Any


def vllm() -> None:
    """Makes each of vLLM's workers look for the flag, which is not known yet."""
    from vllm.v1.worker.worker_base import WorkerBase

    stock = WorkerBase.__init__
    if hasattr(stock, "looks_for_narrowmm"):
        return

    @functools.wraps(stock)
    def initialise(worker: Any, *arguments: Any, **named: Any) -> None:
        stock(worker, *arguments, **named)
        if vllm_flag(worker.vllm_config) is not False:
            from narrowmm.vllm import install

            install(worker.vllm_config)

    initialise.looks_for_narrowmm = True  # type: ignore[attr-defined]
    WorkerBase.__init__ = initialise


def vllm_flag(config: Any) -> Any:
    """It is in --additional-config because that is part of the key of vLLM's compile cache."""
    additional = config.additional_config
    return additional.get("narrowmm", False) if isinstance(additional, dict) else False
