"""The scan for a wgmma's A registers being overwritten, on listings with planted faults."""

import runpy
from pathlib import Path

import pytest

SCANNER = runpy.run_path(str(Path(__file__).parents[2] / "scripts/scan-wgmma"))

# Two sets of A registers take turns, and each is loaded while the other is in flight.
LOOP = [
    "LDSM.16.M88.4 R4, [R2]",
    "HGMMA.64x8x16.F32.BF16 R24, R4, gdesc[UR4], R24, gsb0",
    "WARPGROUP.DEPBAR.LE gsb0, 0x1",
    "LDSM.16.M88.4 R8, [R2+0x80]",
    "HGMMA.64x8x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0",
    "WARPGROUP.DEPBAR.LE gsb0, 0x1",
    "STS.128 [R2], R8",
    "@P0 BRA 0x0",
    "WARPGROUP.DEPBAR.LE gsb0, 0x0",
    "MOV R8, RZ",
    "EXIT",
]


def faulty_lines(changes):
    lines = [changes.get(index, line) for index, line in enumerate(LOOP)]
    listing = "\n".join(f"    /*{16 * index:04x}*/  {line} ;" for index, line in enumerate(lines))
    return [address // 16 for address in SCANNER["faults"](SCANNER["parse"](listing))]


@pytest.mark.parametrize(
    ("changes", "lines"),
    [
        pytest.param({}, [], id="sound"),
        pytest.param({6: "MOV R11, RZ"}, [6], id="last register"),
        pytest.param({6: "MOV R12, RZ"}, [], id="next register"),
        pytest.param({6: "LDS.128 R6, [R2]"}, [6], id="wide load"),
        pytest.param({6: "SHFL.IDX PT, R9, R3, RZ, 0x1f"}, [6], id="predicate first"),
        pytest.param({5: "NOP"}, [0], id="round the loop"),
        pytest.param({2: "WARPGROUP.DEPBAR.LE gsb0, 0x2"}, [3], id="short wait"),
        pytest.param({8: "@P1 WARPGROUP.DEPBAR.LE gsb0, 0x0"}, [9], id="optional wait"),
        pytest.param({6: "@P1 BRA 0x90"}, [9], id="jump past the wait"),
    ],
)
def test_only_a_write_before_the_wait_is_a_fault(changes, lines):
    assert faulty_lines(changes) == lines
