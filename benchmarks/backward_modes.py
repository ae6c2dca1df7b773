"""Each backward mode against the iteration count: forward time, backward time, peak memory and gradient error.

python benchmarks/backward_modes.py [--iterations 3 10 30] [--plot out/backward_modes.png]
"""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from pathlib import Path

if not __package__:  # Run as a script.
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import plots
from benchmarks.harness import ROOT, Result, Setup, Skipped, job, require_same
from benchmarks.report import Row, Section, Table, Target, megabytes, seconds

MODES = ("unroll", "implicit", "truncated", "dlm", "first_order")
ITERATIONS = (3, 10, 30)


def measure(setup: Setup, iterations: Sequence[int] = ITERATIONS) -> Result:
    batch, counts = (8, iterations[:2]) if setup.quick else (256, iterations)
    results: Result = {
        "iterations": counts,
        "differences": job("gradients.finite_differences", counts=counts, batch=batch),
        "modes": {m: [job("gradients.mode", name=m, iterations=n, batch=batch) for n in counts] for m in MODES},
    }
    try:
        results["training"] = job("gradients.training_split", workloads=setup.program("workloads.py"))
    except Skipped as reason:
        print(f"  `train_pose_graph` is left out: {reason}")
    return results


def _errors(results: Result, mode: str) -> list[float]:
    pairs = zip(results["modes"][mode], results["differences"]["runs"])
    return [math.dist(r["gradient"], exact["gradient"]) / math.hypot(*exact["gradient"]) for r, exact in pairs]


def tables(results: Result) -> list[Table]:
    rows = []
    for mode, runs in results["modes"].items():
        for n, r, exact, error in zip(
            results["iterations"], runs, results["differences"]["runs"], _errors(results, mode)
        ):
            require_same(f"the loss after {n} iterations, under {mode} and no_grad", r["loss"], exact["loss"], 1e-9)
            times = seconds(r["forward"]), seconds(r["backward"])
            rows.append(Row([f"`{mode}`", str(n), *times, megabytes(r["mb"]), f"{error:.1e}"]))
    found = [Table("Backward modes", ["Mode", "Iterations", "Forward", "Backward", "Memory", "Gradient error"], rows)]
    if "training" in results:
        forward, backward, preparing = (results["training"][key] for key in ("forward", "backward", "preparing"))
        splits = {
            "as called": (forward, backward),
            "preparing the gradient counted as backward": (forward - preparing, backward + preparing),
        }
        rows = [Row([how, seconds(f), seconds(b)], Target(b / f, 0.5, at_most=True)) for how, (f, b) in splits.items()]
        found.append(Table("Implicit gradient of `train_pose_graph`", ["Split", "Forward", "Backward", "Share"], rows))
    return found


def plot(results: Result, path: Path) -> None:
    titles = {"Forward (s)": "forward", "Backward (s)": "backward", "Peak memory (MB)": "mb"}
    panels = {
        title: {mode: [r[key] for r in runs] for mode, runs in results["modes"].items()}
        for title, key in titles.items()
    }
    panels["Relative gradient error"] = {mode: _errors(results, mode) for mode in results["modes"]}
    plots.curves("iterations", results["iterations"], panels, path)


BACKWARD = Section(measure, tables, plot)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--iterations", type=int, nargs="+", default=ITERATIONS, metavar="N")
    parser.add_argument("--plot", type=Path, default=ROOT / "out/backward_modes.png")
    parser.add_argument("--quick", action="store_true", help="a small batch, and the first two iteration counts")
    options = parser.parse_args()
    if min(options.iterations) < 1:
        parser.error("--iterations must be 1 or more")
    results = measure(Setup(quick=options.quick), sorted(options.iterations))
    print(*(table.markdown() for table in tables(results)), sep="\n\n")
    plot(results, options.plot)
    print(f"\nwrote {options.plot}")


if __name__ == "__main__":
    main()
