"""Machine code kept on disk: never stale, and never needed.

numba compares only the file in which a kernel is written, though its code holds all that it calls.
It also raises where there is no place to write. Here a cache only ever saves time.
"""

import contextlib
import functools
import hashlib
import re
from pathlib import Path
from typing import Any

from numba.core.caching import FunctionCache, IndexDataCacheFile

_ROOT = Path(__file__).parent.parent
# Parsing the files in full would slow every import. The package has only absolute `from` imports.
_IMPORT = re.compile(rb"^ *from (pymc_confreg[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def source_version(*modules: str) -> int:
    """Hash some modules of the package, and all that they import from it."""
    files = sorted({file for module in modules for file in source_files(module)})
    return int.from_bytes(hashlib.sha256(b"".join(map(_read, files))).digest()[:8])


@functools.cache
def source_files(module: str) -> frozenset[Path]:
    """Find the file of a module, and those of the package that it imports, however indirectly."""
    found: set[Path] = set()
    pending = [*_file_of(module)]
    while pending:
        file = pending.pop()
        if file not in found:
            found.add(file)
            pending += _imported_by(file)
    return frozenset(found)


@functools.cache
def _read(file: Path) -> bytes:
    return file.read_bytes()


@functools.cache
def _file_of(module: str) -> tuple[Path, ...]:
    """Return the file of a module; none for a name that is no module."""
    stem = _ROOT.joinpath(*module.split("."))
    return tuple(file for file in (stem.with_suffix(".py"), stem / "__init__.py") if file.is_file())


@functools.cache
def _imported_by(file: Path) -> list[Path]:
    files: list[Path] = []
    for source, names in _IMPORT.findall(_read(file)):
        module = source.decode()
        for name in re.findall(r"\w+", names.decode()):
            files += _file_of(f"{module}.{name}") or _file_of(module)
    return files


class _Cache(FunctionCache):
    """numba's cache, stamped with all that a function may hold, on a disk that may fail."""

    def __init__(self, function: Any) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp(), source_version(function.__module__)
        self._cache_file = IndexDataCacheFile(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with contextlib.suppress(OSError):
            return super().load_overload(sig, target_context)
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with contextlib.suppress(OSError):
            super().save_overload(sig, data)


def keep_on_disk[T](compiled: T, function: Any) -> T:
    """Give what numba makes of a function a cache, if there is a place for one."""
    # numba's word for "no folder can be written" is RuntimeError.
    with contextlib.suppress(RuntimeError, OSError):
        compiled._cache = _Cache(function)  # type: ignore[attr-defined]
    return compiled
