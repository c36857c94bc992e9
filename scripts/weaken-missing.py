"""Makes narrowmm's undefined symbols weak, so that an incomplete build still loads."""

import struct
import subprocess
import sys
from pathlib import Path

defined, missing = set(), set()
for path in map(Path, sys.argv[1:]):
    elf = bytearray(path.read_bytes())
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [struct.unpack_from("<IIQQQQII", elf, table + 64 * i) for i in range(count)]
    symbols = next(section for section in sections if section[1] == 11)
    names = sections[symbols[6]][4]
    with path.open("r+b") as file:
        for at in range(symbols[4], symbols[4] + symbols[5], 24):
            start, info, _, section = struct.unpack_from("<IBBH", elf, at)
            name = elf[names + start : elf.index(0, names + start)].decode()
            if name.startswith(("_ZN8narrowmm", "_ZNK8narrowmm")):
                (defined if section else missing).add(name)
                if not section and info >> 4 == 1:
                    file.seek(at + 4)
                    file.write(bytes([0x20 | info & 15]))
if missing - defined:
    print("Not defined yet; a call to one of these crashes:", flush=True)
    subprocess.run(["c++filt", "-p", *sorted(missing - defined)], check=True)
