"""Lines in vLLM's log, one for all the layers of which the same is true."""

import logging

_logger = logging.getLogger("vllm.narrowmm")  # vLLM sets up the loggers under its own name
_said: set[str] = set()


def say_once(level: int, layer_name: str, text: str) -> None:
    if text not in _said:
        _said.add(text)
        _logger.log(level, "narrowmm: %s, and layers like it: %s", layer_name, text)
