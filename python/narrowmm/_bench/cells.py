"""What the benchmark runs. A cell is a shape, a recipe, a token count and a kind of traffic."""

import csv
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import ClassVar


@dataclass(frozen=True)
class MoeShape:
    kind: ClassVar[str] = "moe"
    name: str
    experts: int
    local_experts: int
    top_k: int
    hidden: int
    intermediate: int
    routing: str = "renormalize"
    activation: str = "swiglu"

    @property
    def weight_count(self) -> int:
        return 3 * self.local_experts * self.hidden * self.intermediate


@dataclass(frozen=True)
class GemmShape:
    kind: ClassVar[str] = "gemm"
    name: str
    n: int
    k: int

    @property
    def weight_count(self) -> int:
        return self.n * self.k


@dataclass(frozen=True)
class Recipe:
    name: str
    weights: str
    act_format: str | None = None
    fast_accum: bool = False
    # "batch_invariant", "fast_sum", "unpacked" or "sparse": reported against the cell without it.
    variant: str = ""
    group_size: int | None = None
    zero_points: bool = False  # with FP16 scales, as AWQ and GPTQ files have them

    @property
    def flops_per_second(self) -> float:
        """The best rate that any kernel has sustained on an H100 in this recipe's arithmetic."""
        return 1600e12 if (self.act_format or "").startswith("fp8") else 820e12


BYTES_PER_SECOND = 3.2e12

RECIPES = {
    recipe.name: recipe
    for recipe in (
        Recipe("bf16", "bf16"),
        Recipe("fp8_tensor", "fp8", "fp8", fast_accum=True),
        Recipe("fp8_row", "fp8_row", "fp8_row"),
        Recipe("fp8_block", "fp8_block", "fp8_group"),
        Recipe("mxfp8", "mxfp8", "mxfp8"),
        Recipe("mxfp4_w4a8", "mxfp4", "fp8_row", fast_accum=True),
        Recipe("mxfp4_mxfp8", "mxfp4", "mxfp8"),
        Recipe("mxfp4_w4a4", "mxfp4", "mxfp4"),
        Recipe("nvfp4_w4a4", "nvfp4", "nvfp4"),
        *(Recipe(f"{format}_w4a16", format) for format in ("mxfp4", "nvfp4", "int4")),
        *(
            Recipe(f"{format}_w8a16", format)
            for format in ("fp8", "fp8_row", "fp8_group", "fp8_block", "mxfp8")
        ),
        Recipe("int4_zp_w4a16", "int4", group_size=128, zero_points=True),
        Recipe("int4_zp64_w4a16", "int4", group_size=64, zero_points=True),
        Recipe("int4_zp32_w4a16", "int4", group_size=32, zero_points=True),
        Recipe("int4_w4a8", "int4", "fp8_row", group_size=128),
        Recipe("mxfp4_fp8_group", "mxfp4", "fp8_group"),
        # The last two and mxfp4_w4a8 differ in fast_accum. These are each with the other setting.
        Recipe("int4_w4a8_fast", "int4", "fp8_row", fast_accum=True, group_size=128),
        Recipe("mxfp4_fp8_group_fast", "mxfp4", "fp8_group", fast_accum=True),
        Recipe("mxfp4_w4a8_precise", "mxfp4", "fp8_row"),
        Recipe("int8_w8a16", "int8", group_size=-1),
        Recipe("fp8_block64", "fp8_block", "fp8_group", group_size=64),
        Recipe("fp8_block32", "fp8_block", "fp8_group", group_size=32),
    )
}


SETS = ("moe", "recent", "few", "routed", "skewed", "hot", "fast_sum", "gemm", "between")

# How a layer's tokens spread over its experts, by the name of the set. Each expert's logits get
# this many times a normal number of its own. In the set "routed" the layer computes the logits.
SKEWS = {"routed": 0.0, "skewed": 0.5, "hot": 1.0}


def traffic_of(set_name: str) -> str:
    """Empty for given logits that favour no expert."""
    return set_name if set_name in SKEWS else ""


@dataclass(frozen=True)
class Cell:
    shape: MoeShape | GemmShape
    recipe: Recipe
    tokens: int
    set: str = ""  # empty for a cell with even traffic that is not in cells.tsv
    # From cells.tsv, for an H100.
    floor_us: float | None = None
    peer_us: float | None = None
    peer: str | None = None

    @property
    def traffic(self) -> str:
        return traffic_of(self.set)

    def with_variant(self, variant: str) -> "Cell":
        return Cell(self.shape, replace(self.recipe, variant=variant), self.tokens, self.traffic)


def _read(name: str) -> list[dict[str, str]]:
    text = (Path(__file__).parent / "data" / name).read_text(encoding="utf-8")
    return list(csv.DictReader(text.splitlines(), delimiter="\t"))


def shapes() -> dict[str, MoeShape | GemmShape]:
    found: dict[str, MoeShape | GemmShape] = {}
    for row in _read("moe_workloads.tsv"):
        sizes = ("experts", "local_experts", "top_k", "hidden", "intermediate")
        experts, local, top_k, hidden, intermediate = (int(row[size]) for size in sizes)
        found[row["name"]] = MoeShape(
            row["name"], experts, local, top_k, hidden, intermediate, row["routing"],
            row["activation"],
        )  # fmt: skip
    for row in _read("gemm_workloads.tsv"):
        found[row["name"]] = GemmShape(row["name"], int(row["n"]), int(row["k"]))
    return found


def table_cells() -> list[Cell]:
    known = shapes()
    return [
        Cell(
            known[row["workload"]],
            replace(RECIPES[row["recipe"]], variant="fast_sum" if row["set"] == "fast_sum" else ""),
            int(row["tokens"]),
            row["set"],
            float(row["floor_us"]),
            float(row["peer_us"]) if row["peer"] else None,
            row["peer"],
        )
        for row in _read("cells.tsv")
    ]


def format_cells() -> list[Cell]:
    """Memory-bound cells for every recipe, for unpacked 4-bit weights and for sparse weights."""
    known = shapes()
    cells = [Cell(known["mixtral-8x7b"], recipe, 32) for recipe in RECIPES.values()]
    for variant, names in (
        ("unpacked", ("mxfp4_w4a16", "nvfp4_w4a16", "int4_w4a16")),
        ("sparse", ("bf16", "fp8_tensor")),
    ):
        for name in names:
            cell = Cell(known["llama70b-down"], RECIPES[name], 16)
            cells += [cell, cell.with_variant(variant)]
    return cells


def select(
    cells: Sequence[Cell] | None = None,
    *,
    sets: Collection[str] = (),
    kinds: Collection[str] = (),
    workloads: Collection[str] = (),
    recipes: Collection[str] = (),
    tokens: Collection[int] = (),
) -> list[Cell]:
    """Filters `cells`, by default those of cells.tsv. An empty filter keeps everything."""
    return [
        cell
        for cell in (table_cells() if cells is None else cells)
        if (not sets or cell.set in sets)
        and (not kinds or cell.shape.kind in kinds)
        and (not workloads or cell.shape.name in workloads)
        and (not recipes or cell.recipe.name in recipes)
        and (not tokens or cell.tokens in tokens)
    ]
