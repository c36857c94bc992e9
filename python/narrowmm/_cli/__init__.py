"""The command line. Each module here whose name has no leading underscore is a subcommand.

Its docstring is the help. It defines `add_arguments(parser)` and `run(arguments) -> exit status`.
"""

import argparse
import importlib
import pkgutil
import sys
from collections.abc import Sequence

from narrowmm._native.call import ask


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="narrowmm", description="Low-precision GEMM and fused Mixture-of-Experts layers."
    )
    parser.add_argument("--version", action="version", version=f"narrowmm {ask('version')}")
    commands = parser.add_subparsers(dest="command", required=True)
    for entry in pkgutil.iter_modules(__path__):
        if entry.name.startswith("_"):
            continue
        module = importlib.import_module(f"{__name__}.{entry.name}")
        description = module.__doc__ or ""
        command = commands.add_parser(
            entry.name,
            help=description.partition("\n")[0],
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, OSError) as error:
        print(f"narrowmm {arguments.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
