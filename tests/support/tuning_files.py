"""A tuning file of a test's own."""

import pytest


@pytest.fixture
def file(tmp_path):
    """A tuning file whose winners do not outlast the test."""
    before = _tuning.tuning_file()
    yield tmp_path / "tuning.json"
    _tuning._native.narrowmm_use_tuning_file(before.encode())
