"""Times dense GEMMs under each of their configs, for bench/fit_costs.cpp.

  python bench/sweep_configs.py timings.tsv --gemm 4096,4096 10240,8192 --rows 32 64

A config whose result is wrong is named, and left out.
"""

import argparse
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from narrowmm._bench import RECIPES, GemmShape, Replay, build


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("tsv", type=Path)
    add("--gemm", nargs="+", required=True, metavar="N,K")
    add("--rows", nargs="+", type=int, default=[1, 16, 32, 64, 128, 256, 1024])
    add("--recipe", nargs="+", choices=RECIPES, default=["bf16", "fp8_block", "nvfp4_w4a16"])
    add("--config", nargs="+", default=[], help="to time beside those that the library lists")
    add("--device", default="cuda")
    arguments = parser.parse_args()
    failed = False
    with arguments.tsv.open("w") as file, ThreadPoolExecutor(16) as pool:
        for name, sizes in itertools.product(arguments.recipe, arguments.gemm):
            recipe, (n, k) = RECIPES[name], map(int, sizes.split(","))
            problem = build(GemmShape(sizes, n, k), recipe, arguments.device)
            kind = (recipe.weights, recipe.act_format or "bf16", int(recipe.fast_accum))
            for rows in arguments.rows:
                case = problem.case(rows)
                configs = dict.fromkeys(case.configs() + arguments.config)
                first_calls = {config: pool.submit(case.calls(config)[0]) for config in configs}
                errors = {config: call.exception() for config, call in first_calls.items()}
                for config, error in errors.items():
                    if error is None:
                        replay = Replay(case.calls(config))
                        microseconds = replay.time_us()
                        if case.check(replay.output).passed:
                            fields = (*kind, n, k, rows, config, f"{microseconds:.2f}")
                            print(*fields, sep="\t", file=file, flush=True)
                            continue
                    failed |= not isinstance(error, ValueError)
                    print(name, sizes, rows, config, error or "is wrong", file=sys.stderr)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
