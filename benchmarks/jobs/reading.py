"""`solver.io.read`, on files that the system has cached."""

from __future__ import annotations

from pathlib import Path

from solver import io

from ..harness import Result
from .meters import best, peak_mb


def read(path: str) -> Result:
    baseline = peak_mb()
    io.read(path)
    used = peak_mb() - baseline
    files = Path(path).iterdir() if Path(path).is_dir() else [Path(path)]
    return {"mb": used, "best": best(lambda: io.read(path)), "file_mb": sum(f.stat().st_size for f in files) / 2**20}


def write_tenfold(source: str, path: str) -> Result:
    """Ten copies of a BAL problem in one file, with the numbers spelt as in the original."""
    header, *lines = Path(source).read_text().splitlines()
    sizes = cameras, points, seen = [int(word) for word in header.split()]
    observations = [line.split(maxsplit=2) for line in lines[:seen]]
    copies = [
        f"{int(c) + k * cameras} {int(p) + k * points} {pixel}" for k in range(10) for c, p, pixel in observations
    ]
    values = 10 * lines[seen : seen + 9 * cameras] + 10 * lines[seen + 9 * cameras :]
    Path(path).write_text("\n".join([" ".join(str(10 * size) for size in sizes), *copies, *values, ""]))
    return {}
