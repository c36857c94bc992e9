"""Replaces the model in a folder, wholly or not at all."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

# What an earlier model leaves that would be taken for a part of the new one.
_OF_A_MODEL = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(hf_quant|generation)_config\.json"
    r"|narrowmm\.json"
)


@contextlib.contextmanager
def staged(target: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields an empty folder. If the block ends well, its files move into `target`."""
    folder = Path(target).expanduser()
    if folder.is_file():
        raise ValueError(f"{folder} is a file, expected a folder")
    made = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    # Inside the target, so that it is on the same disk and moving is renaming.
    work = Path(tempfile.mkdtemp(prefix=".saving-", dir=folder))
    new, old = work / "new", work / "old"
    try:
        new.mkdir()
        old.mkdir()
        yield new
        _exchange(folder, new, old)
        shutil.rmtree(old)
    finally:
        shutil.rmtree(new, ignore_errors=True)
        # Only what is empty goes: `old` is not if its files could not be put back.
        for path in (old, work, *made):
            with contextlib.suppress(OSError):
                path.rmdir()


def _exchange(folder: Path, new: Path, old: Path) -> None:
    """config.json goes first and comes last, so that no mix of two models can ever be opened."""
    coming = sorted(os.listdir(new), key=lambda name: name == "config.json")
    going = [name for name in os.listdir(folder) if name in coming or _OF_A_MODEL.fullmatch(name)]
    moves = [(folder / n, old / n) for n in sorted(going, key=lambda name: name != "config.json")]
    moves += [(new / name, folder / name) for name in coming]
    started = 0
    try:
        for source, destination in moves:
            started += 1
            source.rename(destination)
    except BaseException:
        for source, destination in reversed(moves[:started]):
            if not os.path.lexists(source):
                destination.rename(source)
        raise
