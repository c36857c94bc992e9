"""nm.autotune and `narrowmm tune`. tests/cpp/mock has the tuner's decisions and its file."""
# ruff: noqa: F811

import json

import pytest
import torch

import narrowmm as nm
from checks import assert_rows_close, assert_same_bits
from narrowmm._cli import main
from narrowmm._native import tuning as _tuning
from narrowmm._native.call import ask
from narrowmm._native.library import extension
from tuning_files import file  # noqa: F401


def random(*shape, device="cuda"):
    return torch.randn(shape, device=device).bfloat16()


def test_the_cpu_has_nothing_to_tune(file):
    x, w = random(3, 64, device="cpu"), random(32, 64, device="cpu")
    with nm.autotune(file=file) as results:
        y = nm.gemm(x, w)
    assert_same_bits(y, nm.gemm(x, w))
    assert (results, file.exists(), extension.get_tuning_file()) == ([], False, str(file))


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is the folder"), nm.autotune(file=tmp_path):
        pass


def test_progress_is_drawn(capsys):
    reporter = _tuning._Reporter(visible=True)
    for done in range(3):
        reporter.step("gemm n=8", done, 2)
    assert "gemm n=8" in capsys.readouterr().err


@pytest.mark.gpu
def test_an_interrupt_stops_the_search(file, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(_tuning._Reporter, "step", interrupt)
    with pytest.raises(KeyboardInterrupt), nm.autotune(file=file) as results:
        nm.gemm(random(4, 256), random(64, 256))
    assert (results, file.exists()) == ([], False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--gemm 64 --recipe bf16", "expected N,K"),
        ("--gemm 64,64", "need a --recipe"),
        ("--model somewhere", "--layer"),
    ],
)
def test_the_command_refuses_bad_options(arguments, message, capsys):
    assert main(["tune", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.slow
def test_a_tuned_layer_is_right_in_place_and_in_its_bucket(file):
    weights = [random(4, 128, 128) / 11 for _ in range(3)]
    layer = nm.MoE(*weights, routing=nm.Routing("renormalize", top_k=2))
    x, logits = random(12, 128), random(12, 4)
    expected = layer(x, logits)
    in_place = x.clone()
    for _ in range(4):  # so that the call would be replayed
        layer(in_place.copy_(x), logits, out=in_place)
    in_place.copy_(x)
    with nm.autotune(file=file) as results:
        layer(in_place, logits, out=in_place)
    assert_rows_close(in_place, expected, 1e-2)

    (result,) = results
    assert 0 < result.microseconds <= result.default_microseconds
    assert [entry["config"] for entry in json.loads(file.read_text())["entries"]] == [result.config]
    assert_same_bits(layer(x, logits, config=result.config), in_place)
    assert_rows_close(layer(x[:11], logits[:11]), expected[:11], 1e-2)

    counts = ask("kernel_counts")
    with nm.autotune(file=file) as again:
        layer(x, logits)
    assert (again, ask("kernel_counts")) == (results, counts)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_command_tunes_a_gemm(file, capsys):
    arguments = ["--gemm", "256,256", "--recipe", "bf16", "--tokens", "2", "--file", str(file)]
    assert main(["tune", *arguments]) == 0
    (entry,) = json.loads(file.read_text())["entries"]
    assert entry["config"] in capsys.readouterr().out
