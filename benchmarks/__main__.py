"""Runs the benchmarks beside the peers, and rewrites the tables of docs/performance.md.

The raw results go to out/benchmarks, with a report of every table and its targets. The page takes table 0 of a section
between `<!-- begin NAME 0 -->` and `<!-- end NAME 0 -->`, and so on.

The status is 1 if a run fails or two runs disagree on a cost. A missed target or a skipped peer is only reported.
"""

from __future__ import annotations

import argparse
import json
import os
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from . import (
    against_baselines,
    against_native,
    against_theseus,
    backward_modes,
    bundles,
    control,
    fitting,
    harness,
    learned_slam,
    machine,
    online,
    scaling,
)
from .harness import ROOT, Failed, Mismatch, Setup, Skipped
from .report import splice

SECTIONS = {
    "workloads": against_theseus.STANDARD,
    "wide": against_theseus.WIDE,
    "ceres": against_native.CERES,
    "bundles": bundles.BUNDLES,
    "gtsam": against_native.GTSAM,
    "baselines": against_baselines.BASELINES,
    "control": control.CONTROL,
    "fitting": fitting.FITTING,
    "learned-slam": learned_slam.LEARNED_SLAM,
    "online": online.ONLINE,
    "cholmod": against_native.CHOLMOD,
    "marginals": scaling.MARGINALS,
    "threads": scaling.THREADS,
    "growth": scaling.GROWTH,
    "large": scaling.LARGE,
    "reading": scaling.READING,
    "backward": backward_modes.BACKWARD,
    "machine": machine.MACHINE,  # Last, when the peers have been installed.
}
PAGE = ROOT / "docs/performance.md"


def measure(names: Sequence[str], setup: Setup, store: Path) -> list[str]:
    """Stores each section's results and prints its tables. Gives the sections that failed."""
    failed = []
    for name in names:
        print(f"\n== {name}", flush=True)
        began = time.perf_counter()
        try:
            results = SECTIONS[name].measure(setup)
            stored = {"provenance": machine.provenance(), "seconds": time.perf_counter() - began, "results": results}
            (store / f"{name}.json").write_text(json.dumps(stored, indent=1))
            print(*(table.markdown() for table in SECTIONS[name].tables(results)), sep="\n\n")
            print(f"\n{name} took {stored['seconds']:.0f} s", flush=True)
        except Skipped as reason:
            print(f"SKIPPED {name}: {reason}")
        except (Failed, Mismatch) as error:
            print(f"FAILED {name}: {error}")
            failed.append(name)
    return failed


def render(store: Path, page: Path) -> list[str]:
    """Writes the report, rewrites the page, and prints what is missed. Gives the sections that were refused."""
    text, report, refused = page.read_text(encoding="utf-8"), [], []
    for name, section in SECTIONS.items():
        if not (file := store / f"{name}.json").exists():
            continue
        stored = json.loads(file.read_text())
        try:
            tables = section.tables(stored["results"])
        except Mismatch as error:
            print(f"REFUSED {name}: {error}")
            refused.append(name)
            continue
        report += [f"## {name}", *(table.markdown() for table in tables), stored["provenance"]]
        if section.plot:
            section.plot(stored["results"], page.parent / f"figures/{name}.png")
        for number, table in enumerate(tables):
            text = splice(text, f"{name} {number}", table.markdown(targets=False))
        for miss in (miss for table in tables for miss in table.misses()):
            print(f"MISSED {miss}")
    (store / "report.md").write_text("\n\n".join(report) + "\n", encoding="utf-8")
    page.write_text(text, encoding="utf-8")
    return refused


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add, either = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    either("--only", type=lambda text: text.split(","), metavar="A,B", help=f"some of: {', '.join(SECTIONS)}")
    either("--render", action="store_true", help="measure nothing; rewrite the page from the stored results")
    add("--quick", action="store_true", help="small sizes, to see that all runs; the page goes to out/benchmarks-quick")
    add("--peers-venv", type=Path, default=Setup.peers_venv, help="made if absent (default: build/peers)")
    add("--ceres-driver", type=Path, default=Setup.ceres_driver, help="built if absent (default: build/ceres/driver)")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.only or () if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}; choose from {', '.join(SECTIONS)}")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    setup = Setup(options.peers_venv.absolute(), options.ceres_driver.absolute(), quick=options.quick)
    store = ROOT / ("out/benchmarks-quick" if options.quick else "out/benchmarks")
    store.mkdir(parents=True, exist_ok=True)
    page = Path(shutil.copy(PAGE, store)) if options.quick else PAGE
    if hasattr(os, "sched_setaffinity"):  # Children inherit it, so that no library gets more cores than another.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: harness.THREADS])
    failed = measure([] if options.render else options.only or list(SECTIONS), setup, store)
    print()
    failed += render(store, page)
    print(f"wrote {page}" + (f", without new results for {', '.join(dict.fromkeys(failed))}" if failed else ""))
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
