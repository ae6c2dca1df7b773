"""Downloads the public data sets of datasets.csv, which tests and benchmarks read. Needs only the standard library.

Files that are present and right are left alone. The status is 1 if any is still missing afterwards.
"""

from __future__ import annotations

import argparse
import bz2
import csv
import hashlib
import http.client
import os
import sys
import urllib.request
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TIME_LIMIT = 60  # Seconds without an answer.


class DataSet(NamedTuple):
    path: str
    sha256: str
    address: str  # Empty where the file has to be fetched by hand.
    source: str
    credit: str


def folder() -> Path:
    return (ROOT / os.environ.get("SOLVER_DATA", "data")).resolve()


def listed(table: Path = ROOT / "benchmarks/datasets.csv") -> list[DataSet]:
    with table.open(encoding="utf-8", newline="") as file:
        return [DataSet(**row) for row in csv.DictReader(file)]


def fetch(entry: DataSet, into: Path, mirror: str | None) -> None:
    """Raises ValueError or OSError if it cannot. No file is replaced, and none is written unless it is right."""
    target = into / entry.path
    if target.exists():
        if hashlib.sha256(target.read_bytes()).hexdigest() != entry.sha256:
            raise ValueError(f"{target} has another checksum; move it away to fetch it again")
        return
    if not (address := f"{mirror.rstrip('/')}/{entry.path}" if mirror else entry.address):
        raise ValueError("it has no fixed address")
    with urllib.request.urlopen(address, timeout=TIME_LIMIT) as response:
        content = bz2.decompress(response.read()) if address.endswith(".bz2") else response.read()
    if hashlib.sha256(content).hexdigest() != entry.sha256:
        raise ValueError(f"{address} gave a file with another checksum")
    target.parent.mkdir(parents=True, exist_ok=True)
    (partial := target.with_name(target.name + ".partial")).write_bytes(content)
    partial.replace(target)


def main(arguments: Sequence[str] | None = None, entries: Sequence[DataSet] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.data", description=__doc__)
    parser.add_argument("--mirror", metavar="URL", help="a copy of the whole folder, in place of each file's address")
    mirror, missing, entries = parser.parse_args(arguments).mirror, 0, listed() if entries is None else entries
    for entry in entries:
        try:
            fetch(entry, folder(), mirror)
        except (OSError, ValueError, http.client.HTTPException) as error:
            missing += 1
            print(f"{entry.path}: {error}. It comes from {entry.source}.")
    print(f"{len(entries) - missing} of {len(entries)} files are in {folder()}.")
    return int(missing > 0)


if __name__ == "__main__":
    sys.exit(main())
