"""`narrowmm info` and `narrowmm bench`."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import narrowmm as nm
import oracle
from checks import assert_rows_close
from narrowmm._bench import RECIPES, GemmShape, MoeShape, build, reference, runner, select, shapes
from narrowmm._bench.cells import BYTES_PER_SECOND, SETS, Cell
from narrowmm._bench.report import summary
from narrowmm._bench.results import Result, Run
from narrowmm._cli import main
from problems import random_weights

TINY_LAYER = ["--moe", "4,2,256,128", "--tokens", "19"]
HUMMING_RECIPES = ["mxfp4_w4a16", "mxfp4_w4a8", "nvfp4_w4a16", "int4_w4a16", "int4_zp_w4a16"]
HUMMING_RECIPES += ["int4_w4a8", "mxfp4_fp8_group", "int8_w8a16", "fp8_block", "fp8_block64"]


def test_info_runs_as_a_module():
    result = subprocess.run(
        [sys.executable, "-m", "narrowmm", "info"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    for word in ("narrowmm", "PyTorch", "driver", "compiler", "GPU", "cache"):
        assert word in result.stdout


def test_the_command_tells_its_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"narrowmm {nm.__version__}\n"


@pytest.mark.parametrize("traffic", ["routed", "hot"])
def test_other_traffic_is_timed_and_checked(device, traffic):
    cell = Cell(MoeShape("tiny", 16, 8, 2, 128, 128), RECIPES["int4_w4a16"], 9, traffic)
    (result,) = runner.run([cell], runner.Settings(device))
    assert result.failure is None and 0 < result.error <= result.bound
    first, second = build(cell.shape, cell.recipe, device).case(9, traffic).calls()[:2]
    assert len(first.args) == (1 if traffic == "routed" else 2)
    assert not torch.equal(first.args[-1], second.args[-1])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--set routed,hot", ["1 routed", "8 routed", "64 routed", "512 hot", "4096 hot"]),
        ("--tokens 2,3,512", ["2 few", "3 ", "512 moe", "512 skewed", "512 hot", "512 fast_sum"]),
        ("--set hot --tokens 3", ["3 hot"]),
    ],
)
def test_bench_picks_cells_by_set(monkeypatch, options, expected):
    chosen = []
    monkeypatch.setattr(runner, "run", lambda cells, settings: chosen.extend(cells) or [])
    assert main(["bench", "--workload", "kimi-k2-tp8", *options.split()]) == 0
    assert [f"{cell.tokens} {cell.set}" for cell in chosen] == expected


def test_a_run_that_the_first_release_saved_opens(tmp_path):
    cell = {"kind": "moe", "workload": "w", "recipe": "bf16", "variant": "", "tokens": 1}
    cell |= {"target_us": 2.0, "us": 3.0, "live": [], "kernels": []}
    run = {"version": 1, "card": "", "commit": None, "narrowmm": "0.1.0", "torch": "", "date": ""}
    (tmp_path / "run.json").write_text(json.dumps({**run, "results": [cell]}))
    assert Run.load(tmp_path / "run.json").results[0].us == 3


def test_two_builds_are_compared_by_their_median_runs(tmp_path):
    def save(name, slowdown):
        run = Run.start("cpu")
        for cell in select():
            factor = slowdown if cell.tokens == 1 else 1
            run.results.append(replace(Result.of(cell), us=cell.floor_us * factor))
        run.save(tmp_path / name)
        return tmp_path / name

    new = [save(f"{slowdown}.json", slowdown) for slowdown in (1, 2, 9)]
    script = Path(__file__).parents[2] / "bench" / "compare.py"
    command = [sys.executable, script, "report", *new, "--against", save("old.json", 2.5)]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert " 1.250  1.17  met    layers, 1 token (17)" in out
    assert " 1.000  1.10  SHORT  layers, 4096 tokens (17)" in out


def test_bench_times_and_checks_a_layer(device, tmp_path, capsys):
    path = tmp_path / "run.json"
    assert main(["bench", *TINY_LAYER, "--device", device, "--json", str(path)]) == 0
    saved = json.loads(path.read_text())
    assert saved["card"] in capsys.readouterr().out
    assert [result["recipe"] for result in saved["results"]] == ["bf16", "fp8_block", "nvfp4_w4a16"]
    for result in saved["results"]:
        assert result["us"] > 0 and 0 < result["error"] <= result["bound"]
        assert [peer["failure"] for peer in result["live"]] == [None]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("shape", ["--moe=4,2,512,256", "--gemm=512,1024"])
@pytest.mark.parametrize("recipe", HUMMING_RECIPES)
def test_bench_times_and_checks_humming(shape, recipe, tmp_path):
    pytest.importorskip("humming")
    path = tmp_path / "run.json"
    arguments = [shape, "--recipe", recipe, "--tokens", "19", "--peers", "--json", str(path)]
    assert main(["bench", *arguments]) == 0
    (result,) = json.loads(path.read_text())["results"]
    (peer,) = [peer for peer in result["live"] if peer["name"] == "humming"]
    assert peer["failure"] is None and peer["us"] > 0


@pytest.mark.gpu
def test_bench_lists_kernels(capsys):
    assert main(["bench", *TINY_LAYER, "--recipe", "bf16", "--kernels", "--no-peers"]) == 0
    assert capsys.readouterr().out.count(" µs  ") >= 2


def test_host_times_are_set_against_their_own_cells_torch_add():
    run = Run.start("cpu")
    for cell, times in zip(select(kinds=["gemm"]), [(9, 9), (12, 6), (30, 20)], strict=False):
        run.results.append(replace(Result.of(cell), host_us=times[0], add_host_us=times[1]))
    figures = [figure for label, figure in summary([run]) if label.startswith("host")]
    assert figures == ["12.0, 30.0", "1.5, 2.0"]


def test_bench_compares_batch_invariant_calls(capsys):
    arguments = ["--gemm", "64,256", "--tokens", "3", "--device", "cpu", "--batch-invariant"]
    assert main(["bench", *arguments]) == 0
    assert "batch_invariant time / default time" in capsys.readouterr().out


def test_a_failing_cell_does_not_stop_the_rest(tmp_path, capsys):
    path = tmp_path / "run.json"
    arguments = ["--gemm", "64,63", "--recipe", "mxfp4_w4a16,bf16", "--tokens", "3"]
    assert main(["bench", *arguments, "--device", "cpu", "--json", str(path)]) == 1
    failed, passed = Run.load(path).results
    assert "63" in failed.failure and passed.failure is None and passed.us > 0
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.slow
def test_a_fresh_process_takes_over_from_a_broken_one(monkeypatch):
    monkeypatch.setattr(runner, "_context_is_broken", lambda settings: True)  # here, not there
    cells = [Cell(GemmShape("tiny", 64, 64), RECIPES["bf16"], tokens) for tokens in (1, 2, 3)]
    results = list(runner.run(cells, runner.Settings("cpu")))
    assert [(result.tokens, result.failure) for result in results] == [(n, None) for n in (1, 2, 3)]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_check_tells_right_from_wrong(recipe):
    layers = [shape for shape in shapes().values() if shape.kind == "moe"]
    like = layers[list(RECIPES).index(recipe) % len(layers)]
    layer = MoeShape("tiny", 32, 16, 4, 128, 64, like.routing, like.activation)
    for shape in (layer, GemmShape("tiny", 130, 160)):
        case = build(shape, RECIPES[recipe], "cpu").case(9)
        output = case.calls()[-1]()
        assert case.check(output).passed
        assert not case.check(output.roll(1, 1)).passed
        output[4, 0] = torch.nan
        assert not case.check(output).passed


@pytest.mark.parametrize("format", oracle.QUANTIZED_FORMATS)
def test_the_benchmarks_reference_decodes_like_the_oracle(format):
    w = random_weights(2, 130, 160, format=format, device="cpu")
    assert_rows_close(reference.decode(w, 1), oracle.values(w)[1], 1e-6)


def test_the_method_reproduces_the_tables_floors():
    """Floors depend on which experts the logits reach, so this checks the draws as well."""
    assert len(select()) == 316
    assert {cell.set for cell in select()} == set(SETS)
    layers = select(workloads=["qwen3-30b-a3b", "deepseek-v3-ep8"], recipes=["nvfp4_w4a16"])
    for cell in select(layers, sets=["moe", "few", "skewed", "hot"], tokens=[1, 4, 64, 512]):
        if cell.tokens < 512 or cell.shape.local_experts == 32:  # else arithmetic sets the floor
            tiny = replace(cell.shape, hidden=32, intermediate=16)
            case = build(tiny, cell.recipe, "cpu").case(cell.tokens, cell.traffic)
            experts = (case.bytes - 2 * case.x.nbytes) / (3 * (32 * 16 * 9 / 16) + 8)
            weight_bytes = experts * cell.shape.weight_count / cell.shape.local_experts * 9 / 16
            floor_us = (weight_bytes + 4 * cell.tokens * cell.shape.hidden) / BYTES_PER_SECOND * 1e6
            assert floor_us == pytest.approx(cell.floor_us, abs=0.06)


def test_reports_from_saved_runs(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    paths = []
    for index, speedup in enumerate((1.0, 2.0, 4.0)):
        run = Run.start("cpu")
        for cell in select():
            run.results.append(replace(Result.of(cell), us=(cell.peer_us or 100) / speedup))
        paths.append(str(tmp_path / f"{index}.json"))
        run.save(tmp_path / f"{index}.json")
    table, picture = tmp_path / "speed.md", tmp_path / "speed.png"
    assert main(["bench", "--load", *paths, "--markdown", str(table), "--plot", str(picture)]) == 0
    out = capsys.readouterr().out
    assert "2.00  peer time / ours: all MoE cells (76)" in out
    assert "2.00  peer time / ours: MoE, 4-bit weights (35)" in out
    assert "2.00  the worst MoE cell" in out
    assert table.read_text().count("| llama8b-o |") == 40
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("contents", [b"", b"[]", b'{"version": 2}', b"\xff\xfe{"])
def test_a_file_that_is_no_run_is_named(tmp_path, capsys, contents):
    (tmp_path / "other.json").write_bytes(contents)
    assert main(["bench", "--load", str(tmp_path / "other.json")]) == 2
    assert "other.json" in capsys.readouterr().err


def test_bench_times_a_recipe_that_the_table_lacks_beside_one_that_it_has(monkeypatch):
    timed = []
    monkeypatch.setattr(runner, "run", lambda cells, settings: timed.extend(cells) or ())
    recipes = ["fp8_block", "fp8_block64"]
    main(["bench", "--workload=qwen3-30b-a3b", "--tokens=1", "--recipe", ",".join(recipes)])
    assert [cell.recipe.name for cell in timed if not cell.traffic] == recipes
