"""Against the solvers that learned SLAM writes by hand in torch."""

from __future__ import annotations

from functools import partial

from .harness import Result, Setup, fastest, job, require_same
from .report import Row, Section, Table, Target, megabytes, seconds

# The job, its arguments, and the least speed as a multiple of the baseline's.
_WORK = {
    "`DenseBundle`, 3,072 depths a frame": ("dense_bundle", {"pixels": 3072}, 2),
    "`DenseBundle`, 96": ("dense_bundle", {"pixels": 96}, 1.5),
    "`FeatureAlignment`": ("feature_alignment", {}, 1),
}


def _measure(setup: Setup) -> Result:
    rounds, path = 1 if setup.quick else 3, setup.program("baselines.py")

    def both(name: str, switch: str, **arguments: object) -> Result:
        run = partial(job, f"learned_slam.{name}", **arguments)  # type: ignore[arg-type]
        return fastest(rounds, ours=partial(run, **{switch: True}), other=partial(run, **{switch: False}))  # type: ignore[arg-type]

    return {
        "layers": {label: both(name, "ours", path=path, **more) for label, (name, more, _) in _WORK.items()},
        "graphs": {mode: both("pose_graphs", "different", mode=mode) for mode in ("implicit", "unroll")},
    }


def _tables(results: Result) -> list[Table]:
    layers, graphs = [], []
    for label, runs in results["layers"].items():
        ours, other = runs["ours"], runs["other"]
        for a, b in zip(ours["norms"], other["norms"], strict=True):
            require_same(f"{label}, the norm of a value or gradient on solver and on the baseline", a, b, 1e-3)
        cells = [label, megabytes(other["mb"]), megabytes(ours["mb"]), seconds(other["best"]), seconds(ours["best"])]
        layers.append(Row(cells, Target(other["best"] / ours["best"], _WORK[label][2])))
    for mode, runs in results["graphs"].items():
        one, different = runs["other"]["best"], runs["ours"]["best"]
        graphs.append(Row([mode, seconds(one), seconds(different)], Target(different / one, 1.5, at_most=True)))
    headings = ["Work", "Baseline's memory", "solver's", "Baseline's time", "solver's", "Times faster"]
    return [
        Table("A layer and its backward pass, on one thread", headings, layers),
        Table("A batch of 16 pose graphs", ["Backward mode", "One graph", "All different", "Times the time"], graphs),
    ]


LEARNED_SLAM = Section(_measure, _tables)
