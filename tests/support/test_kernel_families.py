"""Keeps the sanitizers' workload working where there is no GPU to run it on."""

import pytest

from kernel_families import FAMILIES, run


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_gives_numbers_on_the_cpu(name):
    result = run(name, "cpu")
    assert result.isfinite().all() and result.any()
