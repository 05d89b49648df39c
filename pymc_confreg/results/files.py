"""Putting a file on disk without losing what was there."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import h5py

from pymc_confreg.errors import ConfregError


class _NotSavedError(OSError, ConfregError):
    """A refusal of ours that keeps the system's ``errno``."""


def check_replaceable(target: Path, group: str, mark: str) -> None:
    """Refuse a path that holds anything but an HDF5 file with one group, which has the attribute ``mark``."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"The folder {target.parent} does not exist.")
    if target.is_dir():
        raise IsADirectoryError(f"{target} is a folder. Pass the path of a file.")
    if not target.exists():
        return
    if not (target.is_file() and _holds_at_most(target, group, mark)):
        raise ConfregError(
            f"{target} is not a saved result alone, and saving here would erase it. Choose another "
            "path, or add result.to_datatree() to the trace with idata.update and save that."
        )
    if not os.access(target, os.W_OK):
        raise PermissionError(f"{target} is read-only. Choose another path.")


def _holds_at_most(target: Path, group: str, mark: str) -> bool:
    if not target.stat().st_size:
        return True
    try:
        with h5py.File(target) as existing:
            return set(existing) == {group} and mark in existing[group].attrs
    except OSError:  # Of another format, damaged, or in use.
        return False


def replace(target: Path, content: bytes | memoryview) -> None:
    """Put ``content`` at ``target`` whole, or not at all."""
    try:
        _write_beside_and_move(target, content)
    except OSError as error:
        raise _NotSavedError(
            error.errno,
            f"The result was not saved to {target}: {error.strerror or error}. Nothing there has "
            "changed. Make room, or choose another path.",
        ) from error


def _write_beside_and_move(target: Path, content: bytes | memoryview) -> None:
    # The folder is private, so nobody reads the draft before it has the old file's permissions.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".confreg-") as folder:
        draft = Path(folder, target.name)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            # Some file systems report a full disk only now.
            os.fsync(file.fileno())
        if target.exists():
            # Only root may give a file away, and Windows has no owners.
            with contextlib.suppress(OSError, AttributeError):
                os.chown(draft, -1, target.stat().st_gid)
                os.chown(draft, target.stat().st_uid, -1)
            shutil.copymode(target, draft)
        draft.replace(target)
