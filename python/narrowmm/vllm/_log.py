"""The plug-in's lines in vLLM's log."""

from narrowmm._serving.log import Log

log = Log("vllm.narrowmm")  # vLLM sets up the loggers under its own name
