"""A run's results, and the JSON file that holds them."""

import json
import math
import platform
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import torch

import narrowmm

from .cells import Cell, traffic_of
from .peers import PeerTime
from .timing import KernelTime

FILE_VERSION = 1


@dataclass
class Result:
    kind: str
    workload: str
    recipe: str
    variant: str
    tokens: int
    set: str = ""
    floor_us: float | None = None
    peer_us: float | None = None  # with `peer`, from cells.tsv
    peer: str | None = None
    us: float | None = None
    host_us: float | None = None
    add_host_us: float | None = None  # of torch.add, timed in turn with the call
    bytes: float = 0
    flops: float = 0
    error: float | None = None
    bound: float | None = None
    config: str | None = None
    failure: str | None = None
    live: list[PeerTime] = field(default_factory=list)
    kernels: list[KernelTime] = field(default_factory=list)

    @staticmethod
    def of(cell: Cell) -> "Result":
        name = (cell.shape.kind, cell.shape.name, cell.recipe.name, cell.recipe.variant)
        return Result(*name, cell.tokens, cell.set, cell.floor_us, cell.peer_us, cell.peer)

    @property
    def traffic(self) -> str:
        return traffic_of(self.set)

    @property
    def key(self) -> tuple[str, str, int, str, str]:
        return self.workload, self.recipe, self.tokens, self.traffic, self.variant


def _commit() -> str | None:
    """The checkout's commit, if this package runs from one."""
    root = Path(narrowmm.__file__).parents[2]
    if not (root / ".git").exists():
        return None
    command = ["git", "-C", str(root), "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None


@dataclass
class Run:
    card: str
    commit: str | None
    narrowmm: str
    torch: str
    date: str
    results: list[Result] = field(default_factory=list)

    @staticmethod
    def start(device: str) -> "Run":
        date = datetime.now(UTC).isoformat(timespec="seconds")
        card = f"CPU ({platform.machine()})" if device == "cpu" else torch.cuda.get_device_name()
        return Run(card, _commit(), narrowmm.__version__, torch.__version__, date)

    def save(self, path: Path) -> None:
        contents = {"version": FILE_VERSION, **asdict(self)}
        for result in contents["results"]:
            if result["error"] is not None and not math.isfinite(result["error"]):
                result["error"] = None  # JSON has no infinity; `failure` tells
        path.write_text(json.dumps(contents, indent=1) + "\n", encoding="utf-8")

    @staticmethod
    def load(path: Path) -> "Run":
        try:
            contents = json.loads(path.read_bytes())
            if (version := contents.pop("version")) != FILE_VERSION:
                raise ValueError(f"its version is {version}, expected {FILE_VERSION}")
            results = contents.pop("results")
            for result in results:
                result.pop("target_us", None)  # in the files of narrowmm 0.1
                result["live"] = [PeerTime(**peer) for peer in result["live"]]
                result["kernels"] = [KernelTime(**kernel) for kernel in result["kernels"]]
            return Run(**contents, results=[Result(**result) for result in results])
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"{path} is not from `narrowmm bench --json`: {error!r}") from error
