import logging

import pytest

from narrowmm._serving import experts, linear
from narrowmm.vllm import _log


@pytest.fixture(autouse=True)
def log(monkeypatch):
    """The vLLM plug-in's lines. Each test starts as a new process would."""
    monkeypatch.setattr(_log.log, "said", set())
    monkeypatch.setattr(experts, "_checked_kinds", set())
    monkeypatch.setattr(linear, "_checked_kinds", set())
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr(_log.log.logger, "handlers", [handler])
    _log.log.logger.setLevel(logging.INFO)
    return lines
