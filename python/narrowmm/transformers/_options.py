"""The options that load and convert share."""

import contextlib
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from narrowmm._native.checks import check_type
from narrowmm._tensor.precision import AUTO, Precision

_RUN_OPTIONS = ("batch_invariant", "fast_accum", "fast_sum", "max_sms", "dependent_launch")


@contextlib.contextmanager
def naming(*places: str) -> Iterator[None]:
    """Starts the messages of errors with the call and the module that they concern."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        message = str(error).removeprefix(places[0] + ": ")
        raise kind(": ".join([*filter(None, places), message])) from error.__cause__


class Options:
    """See narrowmm.convert."""

    def __init__(
        self,
        function: str,
        *,
        quantize: str | None = None,
        weights: str | None = None,
        linear: bool = False,
        skip: Iterable[str | int] = (),
        group_size: int | None = None,
        act_format: str | None = AUTO,
        search: bool = True,
        **run: Any,
    ) -> None:
        for name in run.keys() - _RUN_OPTIONS:
            raise TypeError(f"{function}: there is no option {name!r}")
        if quantize is not None and weights is not None:
            raise ValueError(f"{function}: quantize and weights are one option, expected only one")
        check_type(function, "linear", linear, bool)
        check_type(function, "search", search, bool)
        check_type(function, "skip", skip, list, tuple, set, range)
        for entry in skip:
            check_type(function, "each entry of skip", entry, str, int)
        self.function, self.linear, self.skip, self.run = function, linear, list(skip), run
        self.argument = "quantize" if weights is None else "weights"
        format = quantize if weights is None else weights
        self.precision = Precision(format, act_format, group_size, search)
        self.precision.check(function, self.argument)

    def check_skip(self, names: list[str]) -> None:
        """`names` are those of the modules that would be converted."""
        for entry in self.skip:
            if not any(_matches(entry, name) for name in names):
                raise ValueError(
                    f"{self.function}: skip has {entry!r}, which matches no module that would be "
                    f"converted; expected a layer's number, or a name such as {names[0]!r}"
                )

    def skips(self, name: str) -> bool:
        return any(_matches(entry, name) for entry in self.skip)

    def of(self, name: str) -> "Options":
        """The options for one module. If it is skipped, it has no FP8 sums for fast_accum."""
        if not self.skips(name):
            return self
        return Options(self.function, **{k: v for k, v in self.run.items() if k != "fast_accum"})

    def linear_options(self, act_format: str | None) -> dict[str, Any]:
        taken = ("batch_invariant", "fast_accum") if act_format else ("batch_invariant",)
        return {name: value for name, value in self.run.items() if name in taken}


def layer_number(name: str) -> int | None:
    return next((int(part) for part in name.split(".") if part.isdecimal()), None)


def _matches(entry: str | int, name: str) -> bool:
    """A name matches whole parts of another, anywhere in it."""
    if isinstance(entry, int):
        return layer_number(name) == entry
    return fnmatchcase(f".{name}.", f"*.{entry}.*")
