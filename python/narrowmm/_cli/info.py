"""Say which GPU, driver and compiler were found, or what is missing and how to get it."""

import argparse
import platform
from typing import Any

import torch

from narrowmm._native.call import ask


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require-gpu", action="store_true", help="exit with 1 unless GPU kernels can run"
    )


def _describe(component: dict[str, Any]) -> str:
    return ("" if component["usable"] else "NOT USABLE: ") + component["description"]


def run(arguments: argparse.Namespace) -> int:
    found = ask("system_info")  # reports what is missing, and creates no CUDA context
    built_for = f"built for CUDA {torch.version.cuda}"
    if torch.version.cuda is None:
        built_for = "built without CUDA; for a GPU, install a CUDA 13 build of PyTorch"
    devices = [(f"GPU {index}", _describe(each)) for index, each in enumerate(found["devices"])]
    usable = (
        found["compiler"]["usable"]
        and any(device["usable"] for device in found["devices"])
        and torch.cuda.is_available()
    )
    rows = [
        ("narrowmm", ask("version")),
        ("Python", platform.python_version()),
        ("PyTorch", f"{torch.__version__}, {built_for}"),
        ("driver", _describe(found["driver"])),
        ("compiler", _describe(found["compiler"])),
        ("cuBLAS", _describe(found["blas"])),
        *(devices or [("GPU", "none found")]),
        ("kernel cache", found["cache_directory"] or "none; set NARROWMM_CACHE_DIR to keep one"),
        ("runs on", "the GPU and the CPU" if usable else "the CPU only"),
    ]
    for label, text in rows:
        print(f"{label:<13}{text}")
    return 1 if arguments.require_gpu and not usable else 0
