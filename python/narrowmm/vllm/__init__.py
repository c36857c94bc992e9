"""Runs vLLM's experts on narrowmm. docs/serving.md is its manual.

vllm serve MODEL --additional-config '{"narrowmm": true}'
"""

from typing import Any

from narrowmm.vllm._flag import read_flag
from narrowmm.vllm._seams import check_seams

__all__ = ["install"]


def install(config: Any) -> None:
    """Serves the experts of each model that is built from now on with the flag in its VllmConfig.

    vLLM's workers call this, through the plug-in's entry point.
    """
    read_flag(config)
    check_seams()
    from narrowmm.vllm._choice import wrap_choice  # imports what was just checked

    wrap_choice()
