"""The entry point that SGLang calls."""

from typing import Any

BACKEND = "narrowmm"


def register() -> None:
    """Adds the backend's name, and looks for it whenever a process learns its arguments."""
    from sglang.srt import server_args
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    server_args.add_moe_runner_backend_choices([BACKEND])
    server_args.add_mxfp8_moe_runner_backend_choices([BACKEND])
    HookRegistry.register("sglang.srt.runtime_context.publish", _look_for_flag, HookType.AFTER)


def _look_for_flag(context: Any, arguments: Any, **named: Any) -> None:
    if arguments.moe_runner_backend == BACKEND:
        from narrowmm.sglang import install

        install()
    elif arguments.speculative_moe_runner_backend == BACKEND:
        raise ValueError(
            "narrowmm: --speculative-moe-runner-backend narrowmm needs --moe-runner-backend "
            "narrowmm too"
        )
