"""Runs vLLM's experts and some linear layers on narrowmm. docs/serving.md is its manual.

vllm serve MODEL --additional-config '{"narrowmm": true}'
"""

from typing import Any

from narrowmm.vllm._flag import read_flag
from narrowmm.vllm._seams import check_seams

__all__ = ["install"]


def install(config: Any) -> None:
    """Serves the layers of each model that is built from now on with the flag in its VllmConfig.

    vLLM's workers call this, through the plug-in's entry point.
    """
    read_flag(config)
    check_seams()
    # These import what was just checked.
    from narrowmm.vllm._choice import wrap_choice
    from narrowmm.vllm._few_rows import wrap_few_rows
    from narrowmm.vllm._gate import wrap_gpt_oss
    from narrowmm.vllm._linear import wrap_linear_choice

    wrap_choice()
    wrap_gpt_oss()
    wrap_linear_choice()
    wrap_few_rows()
