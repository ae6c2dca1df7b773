"""The hardware and the versions."""

from __future__ import annotations

import os
import platform
import re
import subprocess
import time
from pathlib import Path

from .harness import ROOT, THREADS, Result, Setup, job
from .report import Row, Section, Table

_CERES_VERSION = r"#define CERES_VERSION_(?:MAJOR|MINOR|REVISION) (\d+)"
_CHOLMOD_VERSION = r"#define CHOLMOD_(?:MAIN|SUB|SUBSUB)_VERSION +(\d+)"


def _find(files: str, pattern: str) -> list[str]:
    paths = sorted(Path(files).parent.glob(Path(files).name))
    return [found for path in paths for found in re.findall(pattern, path.read_text(errors="replace"))]


def _processor() -> str:
    return next(iter(_find("/proc/cpuinfo", r"model name\s*: (.*)")), platform.machine())


def provenance() -> str:
    """Goes under each section, since sections can be measured at different times."""
    commit = subprocess.run("git describe --always", shell=True, cwd=ROOT, capture_output=True, text=True).stdout
    at = f" at commit {commit.strip()}" if commit else ""
    return f"Measured on {time.strftime('%Y-%m-%d')}{at}, on {THREADS} cores of {_processor()}."


def _measure(setup: Setup) -> Result:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    facts = {
        "Date": time.strftime("%Y-%m-%d"),
        "Processor": f"{_processor()}, {THREADS} of {os.cpu_count()} cores",
        "Memory": f"{memory:.0f} GB",
        "System": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        **job("versions.ours"),
    }
    if (python := setup.peers_venv / "bin/python").exists():
        facts |= job("versions.peers", python=str(python))
    headers = {
        "Ceres": (str(setup.ceres_driver.parent / "include/ceres/version.h"), _CERES_VERSION),
        "CHOLMOD": ("/usr/include/suitesparse/cholmod*.h", _CHOLMOD_VERSION),
    }
    return facts | {name: ".".join(parts) for name, where in headers.items() if (parts := _find(*where))}


def _tables(facts: Result) -> list[Table]:
    return [Table("Hardware and versions", ["Part", "As measured"], [Row(fact) for fact in facts.items()])]


MACHINE = Section(_measure, _tables)
