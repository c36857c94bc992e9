"""Fixtures and markers shared by all Python tests."""

import os

import pytest
import torch

pytest.register_assert_rewrite("checks")

NO_GPU = "needs a CUDA GPU, and PyTorch found none"
UNDER_XDIST = "PYTEST_XDIST_WORKER" in os.environ


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: runs on a CUDA GPU; skipped if there is none")
    config.addinivalue_line("markers", "slow: takes more than a few seconds")
    config.addinivalue_line("markers", "timing: needs the machine to itself; skipped under xdist")
    config.addinivalue_line("markers", "exhaustive: compiles for minutes; runs only if named by -m")
    if UNDER_XDIST:
        torch.set_num_threads(1)


def pytest_collection_modifyitems(config, items):
    if "exhaustive" not in config.getoption("markexpr"):
        config.hook.pytest_deselected(
            items=[i for i in items if i.get_closest_marker("exhaustive")]
        )
        items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    has_gpu = torch.cuda.is_available()
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason=NO_GPU))
        elif item.get_closest_marker("timing") and UNDER_XDIST:
            item.add_marker(pytest.mark.skip(reason="run `pytest -m timing` without xdist"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """The name of each backend's device in turn."""
    return request.param


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() != (9, 0) or os.environ.get("NARROWMM_EMULATE"):
        pytest.skip("only Hopper has these kernels")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Charges an asynchronous GPU fault to the test that caused it."""
    result = yield
    if item.get_closest_marker("gpu"):
        torch.cuda.synchronize()
        if torch.cuda.memory_reserved() > 2**30:
            torch.cuda.empty_cache()  # other workers share the card
    return result


def _context_is_broken():
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """A fault breaks a process's CUDA context for good, so later failures would only be noise."""
    result = yield
    if item.get_closest_marker("gpu") and _context_is_broken():
        if UNDER_XDIST:
            os._exit(1)  # the test is reported already, and xdist starts a new worker
        item.session.shouldfail = f"{item.nodeid} broke the CUDA context"
    return result
