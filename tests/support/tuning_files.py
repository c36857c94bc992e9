"""A tuning file of a test's own."""

import pytest

from narrowmm._native.library import extension


@pytest.fixture
def file(tmp_path):
    """A tuning file whose winners do not outlast the test."""
    before = extension.get_tuning_file()
    yield tmp_path / "tuning.json"
    extension.set_tuning_file(before.encode())
