"""GTSAM and CHOLMOD, in the peers' Python. Either may be missing, so each is imported where it is used."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import numpy as np

from ..harness import Result
from .meters import best, timed


def gtsam_solve(path: str, tolerance: float) -> Result:
    """Levenberg-Marquardt with GTSAM's defaults. A prior on the first pose removes the gauge, and costs nothing."""
    import gtsam

    spatial = "SE3" in Path(path).read_text()
    graph, start = gtsam.readG2o(path, spatial) if path.endswith(".g2o") else gtsam.load2D(path)
    first = min(start.keys())
    if spatial:
        graph.add(gtsam.PriorFactorPose3(first, start.atPose3(first), gtsam.noiseModel.Unit.Create(6)))
    else:
        graph.add(gtsam.PriorFactorPose2(first, start.atPose2(first), gtsam.noiseModel.Unit.Create(3)))
    options = gtsam.LevenbergMarquardtParams()
    options.setRelativeErrorTol(tolerance)
    options.setAbsoluteErrorTol(tolerance)
    set_up, optimizer = timed(lambda: gtsam.LevenbergMarquardtOptimizer(graph, start, options))
    seconds, solution = timed(optimizer.optimize)
    return {
        "initial_cost": graph.error(start),
        "final_cost": graph.error(solution),
        "iterations": optimizer.iterations(),
        "solve_seconds": set_up + seconds,
    }


def cholmod_factorisation(path: str) -> Result:
    """The numeric phase alone, in the faster of CHOLMOD's two modes."""
    import scipy.sparse as sp
    from sksparse import cholmod

    matrix, results = sp.load_npz(path), []
    for mode in ("simplicial", "supernodal"):
        factor = cholmod.analyze(matrix, mode=mode)
        seconds = best(partial(factor.cholesky_inplace, matrix))
        results.append({"best": seconds, "mode": mode, "check": factor(np.ones(matrix.shape[0])).sum()})
    return min(results, key=lambda result: result["best"])
