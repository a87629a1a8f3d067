"""NAMD's restart files. It writes them one by one and in place, so only a whole set of one step counts."""

import re
import struct
from pathlib import Path

from outlast import disk

ENDINGS = ("coor", "vel", "xsc")
COLVARS = "colvars.state"


def steps_in(folder: Path) -> list[int]:
    names = (re.fullmatch(r"restart\.(\d+)\.\w+", name) for name in disk.names_in(folder))
    return sorted({int(name[1]) for name in names if name})


def paths(folder: Path, step: int) -> dict[str, Path]:
    return {ending: folder / f"restart.{step}.{ending}" for ending in ENDINGS}


def is_whole(folder: Path, step: int) -> bool:
    found = paths(folder, step)
    try:
        atoms = _atoms_in(found["coor"])
        return bool(atoms) and atoms == _atoms_in(found["vel"]) and step_in_xsc(found["xsc"]) == step
    except FileNotFoundError:
        return False


def step_in_xsc(path: Path) -> int | None:
    found = re.search(rb"(?m)^(\d+)\b.*\n", path.read_bytes())
    return int(found[1]) if found else None


def colvars_state(folder: Path, step: int) -> bytes | None:
    """Colvars writes it before NAMD writes that step's set, always under the same name."""
    for name in (f"restart.{COLVARS}", f"restart.{COLVARS}.old"):
        try:
            text = (folder / name).read_bytes()
        except FileNotFoundError:
            continue
        if (found := re.search(rb"\bstep\s+(\d+)\s", text[:4096])) and int(found[1]) == step:
            return text
    return None


def _atoms_in(path: Path) -> int:
    with path.open("rb") as file:
        head, size = file.read(4).ljust(4, b"\0"), file.seek(0, 2)
    counts = (int(struct.unpack(f"{order}i", head)[0]) for order in "<>")
    return next((count for count in counts if size == 4 + 24 * count), 0)
