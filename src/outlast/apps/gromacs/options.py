"""mdrun's command line. It refuses an option that is given twice, so options are replaced, never added."""

import re
from collections.abc import Sequence
from pathlib import Path

from outlast.errors import UsageError


class Options:
    def __init__(self, arguments: Sequence[str]) -> None:
        self._values: dict[str, list[str]] = {}
        current: list[str] = []
        for word in arguments:
            if not re.match(r"--?[A-Za-z]", word):
                current.append(word)
            elif (name := f"-{word.lstrip('-')}") in self._values:
                raise UsageError(f"mdrun is given {name} twice")
            else:
                current = self._values[name] = []
        if arguments and not re.match(r"--?[A-Za-z]", arguments[0]):
            raise UsageError(f"mdrun takes options, and {arguments[0]!r} is none")

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def is_on(self, name: str, default: bool = False) -> bool:
        if f"-no{name[1:]}" in self:
            return False
        return self._values[name] not in (["no"], ["false"], ["0"]) if name in self else default

    def number(self, name: str) -> float | None:
        try:
            return float(self._values[name][0]) if name in self else None
        except (ValueError, IndexError):
            raise UsageError(f"mdrun's {name} takes a number") from None

    def file(self, name: str, default: str, ending: str) -> str:
        stem = next(iter(self._values.get(name) or self._values.get("-deffnm") or ()), default)
        return stem if stem.endswith(ending) else f"{stem}{ending}"

    @property
    def folders(self) -> list[Path]:
        """One for each simulation."""
        return [Path(name) for name in self._values.get("-multidir") or ["."]]

    @property
    def tpr(self) -> str:
        return self.file("-s", "topol", ".tpr")

    def replacing(self, changes: dict[str, list[str] | None]) -> list[str]:
        """None takes an option out."""
        opposites = {f"-no{name[1:]}" for name in changes} | {f"-{name[3:]}" for name in changes if name[:3] == "-no"}
        merged = {name: values for name, values in self._values.items() if name not in opposites} | changes
        return [word for name, values in merged.items() if values is not None for word in (name, *values)]
