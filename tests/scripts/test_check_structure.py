"""The check of includes and names, on a small tree with planted faults."""

import runpy
from pathlib import Path

import pytest

CHECK = runpy.run_path(str(Path(__file__).parents[2] / "scripts/check-structure"))
SOUND = {
    "include/narrowmm/names.h": """
        enum class Format : int { kBf16, kNewFormat };
        enum class ActivationKind : int { kNone, kSwiglu };
        enum class RoutingMethod : int { kSoftmax };""",
    "src/numerics/names.h": 'Format::kNewFormat; "new_format"; "swiglu"; "softmax"; "bf16";',
    "src/ops/moe.cpp": '#include "cuda/kernels/params.h"\nFormat::kBf16;  // Format::kNewFormat',
    "python/narrowmm/layer.py": 'def layer(activation="swiglu"):\n    return "bf16"',
    "python/narrowmm/compat/upstream.py": 'FORMATS = {1: "new_format"}',
}


def faults(root, files):
    for path, text in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)
    return list(CHECK["faults"](root))


def test_a_sound_tree_passes(tmp_path):
    assert faults(tmp_path, SOUND) == []


@pytest.mark.parametrize(
    ("path", "line"),
    [
        ("src/core/error.cpp", '#include "ops/views.h"'),
        ("src/cpu/gemm.cpp", '#include "cuda/runtime/device.h"'),
        ("src/cuda/kernels/gemm.cuh", '#include "cuda/kernels/../plan/config.h"'),
        ("include/narrowmm/gemm.h", '#include "core/error.h"'),
        ("src/elsewhere/new.cpp", ""),
        ("src/cpu/gemm.cpp", "if (format == Format::kNewFormat) return;"),
        ("src/cpu/gemm.cpp", "using F = formats::NewFormat;"),
        ("src/cuda/kernels/gemm.cuh", "case ActivationKind::kSwiglu:"),
        ("src/torch/names.cpp", 'if (name == "softmax") return;'),
        ("python/narrowmm/tensor.py", 'special = format == "new_format"'),
    ],
)
def test_a_planted_fault_is_found(tmp_path, path, line):
    [fault] = faults(tmp_path, SOUND | {path: line})
    assert fault.startswith(f"{path}:1: ")
