"""Runs SGLang's experts on narrowmm. docs/serving-sglang.md is its manual.

python -m sglang.launch_server --model-path MODEL --moe-runner-backend narrowmm
"""

from narrowmm.sglang._seams import check_seams

__all__ = ["install"]


def install() -> None:
    """Serves the experts of each model that is built from now on with the flag in its arguments.

    SGLang's processes call this, through the plug-in's entry point.
    """
    check_seams()
    from narrowmm.sglang._hooks import add_hooks  # imports what was just checked

    add_hooks()
