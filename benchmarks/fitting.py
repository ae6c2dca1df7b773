"""`curve_fit` against SciPy's and a compiled, vmapped Optimistix; a network against plain torch."""

from __future__ import annotations

from functools import partial

from . import peers
from .harness import Result, Setup, fastest, job, require_same
from .report import Row, Section, Table, Target, seconds

_CURVES = {
    "One decay of 100 points": ("decay", 1),
    "10,000 such decays": ("decay", 10_000),
    "200,000 MRI voxels of 6 points": ("voxels", 200_000),
}
_NETWORKS = [(16, 300), (16, 2000), (42, 1000)]  # The width of its hidden layers, and the samples.


def _measure(setup: Setup) -> Result:
    python, rounds = peers.python_with(setup, "optimistix"), 1 if setup.quick else 2

    def curves(name: str, count: int) -> Result:
        run = partial(job, name=name, count=min(count, 200) if setup.quick else count)
        return fastest(
            rounds,
            scipy=partial(run, "fitting.scipy"),
            optimistix=partial(run, "fitting.optimistix", python=python),
            solver=partial(run, "fitting.ours", covariance=False),
            covariance=partial(run, "fitting.ours", covariance=True),
        )

    def network(width: int, samples: int) -> Result:
        run = partial(job, "fitting.network", width=width, samples=samples)
        return {"samples": samples, **fastest(rounds, plain=partial(run, ours=False), solver=partial(run, ours=True))}

    return {
        "curves": {label: curves(*work) for label, work in _CURVES.items()},
        "networks": [network(*size) for size in _NETWORKS[: 1 if setup.quick else None]],
    }


def _tables(results: Result) -> list[Table]:
    scipy, optimistix, networks = [], [], []
    for label, runs in results["curves"].items():
        # SciPy always gives the covariance, and Optimistix never does.
        for rows, peer, ours in ((scipy, "scipy", "covariance"), (optimistix, "optimistix", "solver")):
            require_same(f"{label}, mean cost on solver and on {peer}", runs[ours]["cost"], runs[peer]["cost"], 1e-6)
            theirs, mine = runs[peer]["best"], runs[ours]["best"]
            bound = None if peer == "optimistix" and _CURVES[label][1] == 1 else 1
            rows.append(Row([label, seconds(theirs), seconds(mine)], Target(theirs / mine, bound)))
    for runs in results["networks"]:
        theirs, mine = runs["plain"]["best"], runs["solver"]["best"]
        label = f"{runs['solver']['weights']:,} weights, {runs['samples']:,} samples"
        require_same(f"{label}, cost on solver and in plain torch", runs["solver"]["cost"], runs["plain"]["cost"], 1e-4)
        networks.append(Row([label, seconds(theirs), seconds(mine)], Target(theirs / mine, 1)))
    return [
        Table("Parameters and covariances", ["Work", "SciPy", "solver", "Times faster"], scipy),
        Table("Parameters alone", ["Work", "Optimistix", "solver", "Times faster"], optimistix),
        Table("Five iterations on a network", ["Work", "Plain torch", "solver", "Times faster"], networks),
    ]


FITTING = Section(_measure, _tables)
