"""Writes files whole or not at all."""

from __future__ import annotations

import bz2
import errno
import gzip
import os
import secrets
import shutil
import sys
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ._source import PathLike

SUFFIXES = {"gzip": ".gz", "bzip2": ".bz2"}
_OTHER_ARCHIVES = (".xz", ".lzma", ".zst", ".lz4", ".zip", ".7z", ".tar", ".tgz")
_OTHER_FORMATS = ("ply", "pcd", "obj", "nvm", "json", "yaml", "csv", "npy", "npz", "pt", "tum", "kitti")
_STREAMS = {"/dev/stdout": 1, "/dev/fd/1": 1, "/dev/stderr": 2, "/dev/fd/2": 2}


def compression_by_name(path: PathLike) -> str | None:
    return next((name for name, suffix in SUFFIXES.items() if Path(path).suffix.lower() == suffix), None)


def format_by_name(path: PathLike, chosen: str | None, formats: Container[str], default: str) -> str:
    """The `chosen` format, or the one of `formats` that the name ends in, or the default. Refuses a name that promises
    another kind of file."""
    name = Path(path)
    if name.suffix.lower() in _OTHER_ARCHIVES:
        raise ValueError(f"{name} would not be the {name.suffix} archive that its name promises; use .gz or .bz2.")
    if chosen is not None:
        return chosen
    if (named := (name.with_suffix("") if compression_by_name(name) else name).suffix.lower()[1:]) in formats:
        return named
    if named in _OTHER_FORMATS:
        raise ValueError(f"{name} would not be the .{named} file that its name promises, but {default}; rename it.")
    return default


def check_target(path: PathLike, folder: bool) -> Path:
    """The real path, after raising the error that writing there is bound to meet."""
    given, target = Path(path), Path(os.path.realpath(path))
    if not os.fspath(path):  # As from a shell variable that is not set. `Path` would take it for the working folder.
        raise OSError(errno.ENOENT, "The name to write to is empty; for the working folder, give '.'.")
    if (given.exists() and given.is_dir() != folder) or (not folder and os.fspath(path).endswith(os.sep)):
        code = errno.ENOTDIR if folder else errno.EISDIR
    elif given.exists() and not (folder or given.is_file()):
        return given  # A pipe or a device.
    elif not target.parent.is_dir():
        code = errno.ENOENT
    elif not all(os.access(p, os.W_OK) for p in (target, target.parent)[: 1 + (not target.is_dir())] if p.exists()):
        code = errno.EACCES
    else:
        return target
    raise OSError(code, os.strerror(code), os.fspath(path))


@contextmanager
def _staging(parent: Path, target: PathLike) -> Iterator[Path]:
    """A scratch folder on the target's file system, from which renaming is atomic."""
    scratch = parent / f".solver-{secrets.token_hex(6)}"
    try:
        scratch.mkdir()
        yield scratch
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(target)) from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _fill(path: Path | int, content: Iterable[bytes], compression: str | None) -> None:
    with open(path, "wb") as raw:
        packed: Any = nullcontext(raw)
        if compression is not None:
            packed = gzip.GzipFile("", "wb", 6, raw, mtime=0) if compression == "gzip" else bz2.BZ2File(raw, "wb")
        with packed as stream:
            for piece in content:
                stream.write(piece)
        raw.flush()
        if os.path.isfile(raw.fileno()):
            os.fsync(raw.fileno())


def write_file(path: PathLike, content: Iterable[bytes], compression: str | None = None) -> None:
    if (stream := _STREAMS.get(os.fspath(path))) is not None:
        # Where the shell has sent a stream to a file, renaming would lose all else that the file has or gets.
        print(end="", file=(sys.stdout, sys.stderr)[stream - 1], flush=True)
        _fill(os.dup(stream), content, compression)
        return
    target = check_target(path, folder=False)
    if target.exists() and not target.is_file():
        _fill(target, content, compression)
        return
    with _staging(target.parent, path) as scratch:
        _fill(scratch / "new", content, compression)
        if target.exists():
            shutil.copymode(target, scratch / "new")
        os.replace(scratch / "new", target)


def write_folder(
    path: PathLike, files: Mapping[str, Iterable[bytes]], replaced: Iterable[str], compression: str | None
) -> None:
    """Puts `files` in place of those named in `replaced`, and leaves the folder's other files alone."""
    target = check_target(path, folder=True)
    with _staging(target if target.exists() else target.parent, path) as scratch:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        for name, content in files.items():
            _fill(new / name, content, compression)
        if not target.exists():
            os.replace(new, target)
            return
        old.mkdir()
        # All the old files leave before a new one comes, so that the folder never holds a mixture.
        moves = [(target / name, old / name) for name in replaced if (target / name).is_file()]
        moves += [(new / name, target / name) for name in files]
        try:
            for origin, destination in moves:
                os.replace(origin, destination)
        except BaseException:
            for origin, destination in reversed(moves):
                if not os.path.lexists(origin):
                    os.replace(destination, origin)
            raise
