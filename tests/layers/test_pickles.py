"""What version 0.1.0 pickled still opens, and new pickles name nothing private.

That version wrote data/pickles_0.1.0.pt: callables with their results for x and their state dicts.
"""

import io
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import narrowmm as nm
from checks import assert_rows_close, assert_same_bits


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    store = (tmp_path_factory.mktemp("group") / "store").as_uri()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", store, world_size=1, rank=0)
    yield torch.load(Path(__file__).parent / "data" / "pickles_0.1.0.pt", weights_only=False)
    dist.destroy_process_group()


def test_old_pickles_give_their_results(stored):
    for name, call in stored["callables"].items():
        assert_rows_close(call(stored["x"]), stored["results"][name], 4e-3, name)
    assert_same_bits(nm.stages.finalize(*stored["rows"]), stored["results"]["rows"])
    assert isinstance(stored["slots"].tiles, nm.stages.Tiles)
    assert stored["slots"].counts.tolist() == [1, 2]


def test_old_state_dicts_are_those_of_today(stored):
    for name, state in stored["states"].items():
        module = stored["callables"][name]
        module.load_state_dict(state)
        assert module.state_dict().keys() == state.keys()
        for key, value in module.state_dict().items():
            assert_same_bits(value, state[key], f"{name}: {key}")


def test_new_pickles_hold_public_names_and_nothing_derived(stored):
    kept = ("shared", "expert_parallel", "tensor_parallel", "linear")
    modules, file = {name: stored["callables"][name] for name in kept}, io.BytesIO()
    torch.save((modules, stored["slots"]), file)
    data = file.getvalue()
    for name, twin in torch.load(io.BytesIO(data), weights_only=False)[0].items():
        assert_same_bits(twin(stored["x"]), modules[name](stored["x"]))
    names = set(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(data)))
    assert {"narrowmm.MoE", "narrowmm.QTensor", "narrowmm.stages.Tiles"} < names
    assert not [name for name in names if name.startswith("narrowmm") and "._" in name]
    assert b":data" not in data


@pytest.mark.slow
def test_transformers_is_imported_on_first_use():
    code = (
        "import sys, narrowmm as nm; assert 'transformers' not in sys.modules; nm.transformers.load"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
