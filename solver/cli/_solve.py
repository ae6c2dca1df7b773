"""`solver solve`."""

from __future__ import annotations

import json
import math
import os
import time
import warnings
from argparse import Namespace
from contextlib import closing
from typing import Any

import numpy as np
import torch

from solver import io
from solver.core import GNCRobustCostFunction, Objective, RobustCostFunction
from solver.io._building import Builder
from solver.io._bundle import far_centre
from solver.io._fields import Data
from solver.io._files import choose_format
from solver.io._output import check_target, write_file
from solver.io._source import warn
from solver.optimizer.nonlinear import GraduatedNonConvexity, NonlinearOptimizerStatus

from ._arguments import OPTIMIZERS
from ._progress import Progress


def solve(options: Namespace) -> None:
    _check_device(options.device, getattr(torch, options.dtype))
    data = io.read(options.file, skip_unknown=options.skip_unknown, max_bytes=options.max_bytes, noise=options.noise)
    _check_options(options, data)
    with closing(Progress(None if options.loss == "gnc" else options.iterations, options.quiet)) as progress:
        began = time.perf_counter()
        local, centre = _centred(data)
        objective, start, file_cost = _objective(options, local)
        info = _optimize(options, objective, progress)
        seconds = time.perf_counter() - began

    status, rejected = info.status[0], _rejected(data, objective, info)
    result = {
        "initial_cost": float(info.initial_err) if file_cost is None else file_cost,
        "final_cost": float(info.last_err),
        "iterations": int(info.iterations),
        "status": status.name,
        "solve_seconds": seconds,
    }
    if start is not None:
        result["init"] = start
    if status is not NonlinearOptimizerStatus.FAIL:
        _warn_of_ignored(options, objective)
        if options.output is not None or options.plot is not None:
            solution = local.with_solution(objective)
            _save(options, data, solution if centre is None else solution.translated(centre), rejected, progress.costs)
    if options.json:
        finite = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in result.items()}
        print(json.dumps(finite | {f"rejected_{name}": np.flatnonzero(m).tolist() for name, m in rejected.items()}))
    if status is NonlinearOptimizerStatus.FAIL:
        raise RuntimeError(f"{options.file}: the solve failed, and nothing was written: {info.reason[0]}")
    if not (options.json or options.quiet):
        print(_summary(options, data, result, info.reason[0], rejected))


def _check_device(name: str, dtype: torch.dtype) -> None:
    try:
        torch.zeros(1, dtype=dtype, device=name).cpu()
    except Exception as error:  # Each back end has its own kind.
        raise ValueError(f"Device {name!r} cannot be used: {str(error).splitlines()[0]}") from None


def _check_options(options: Namespace, data: Data) -> None:
    """Finds before the solve what would go wrong after it."""
    if isinstance(data, io.PoseGraph):
        if options.hold != "nothing" or options.hold_rigs:
            raise ValueError(f"--hold is for cameras, but {options.file} is a pose graph; use FIX lines.")
    elif options.init not in ("auto", "file") or options.trust_odometry is not None:
        raise ValueError(f"--init and --trust-odometry are for pose graphs, which {options.file} is not.")
    if options.output == "-":
        raise ValueError("-o - would make a file of that name; for the standard output, give -q -o /dev/stdout.")
    if options.output is not None:
        choose_format(options.output, data, options.format)
        check_target(options.output, folder=isinstance(data, io.Reconstruction))
        source = options.file
        if isinstance(data, io.Reconstruction) and not os.path.isdir(source):
            source = os.path.dirname(source)
        if options.skip_unknown and os.path.realpath(source) == os.path.realpath(options.output):
            raise ValueError(
                f"With --skip-unknown, -o {options.output} could erase records of the input; write a copy."
            )
    if options.plot is not None:
        from solver.plot._report import picture_format

        picture_format(options.plot)
        others = (os.path.realpath(path) for path in (options.file, options.output) if path is not None)
        if str(check_target(options.plot, folder=False)) in others:
            raise ValueError(f"--plot {options.plot} would overwrite the input or the solution.")


def _centred(data: Data) -> tuple[Any, np.ndarray | None]:
    """A scene that lies far from the origin, moved there, and its old centre. Other data stays, and has None."""
    if isinstance(data, io.PoseGraph) or (centre := far_centre(*data._sample())) is None:
        return data, None
    return data.translated(-centre), centre


def _objective(options: Namespace, data: Data) -> tuple[Objective, str | None, float | None]:
    """As `PoseGraph._build`. A scene has no choice of start."""
    dtype = getattr(torch, options.dtype)
    shared = {"loss": options.loss, "loss_scale": options.loss_scale, "dtype": dtype, "device": options.device}
    try:
        if not isinstance(data, io.PoseGraph):
            held = {"hold": options.hold, "hold_rigs": options.hold_rigs, "anchor": options.optimizer != "lm"}
            return data.objective(**held, **shared), None, None
        trust = options.loss == "gnc" if options.trust_odometry is None else options.trust_odometry
        # Without iterations the file is only being measured or converted.
        init = "file" if options.init == "auto" and not options.iterations else options.init
        return data._build(Builder(**shared), init, trust)
    except ValueError as error:
        raise ValueError(f"{options.file}: {error}") from None


def _optimize(options: Namespace, objective: Objective, progress: Progress) -> Any:
    optimizer: Any = OPTIMIZERS[options.optimizer](objective, max_iterations=options.iterations)
    if options.tolerance is not None:
        optimizer.set_params(abs_err_tolerance=options.tolerance, rel_err_tolerance=options.tolerance)
    if any(isinstance(cost, GNCRobustCostFunction) for cost in objective.cost_functions.values()):
        optimizer = GraduatedNonConvexity(optimizer)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The solve failed", RuntimeWarning)  # It is reported as an error.
        unwatched = options.quiet and options.plot is None  # The native loop then runs without a break.
        return optimizer.optimize(progress_callback=None if unwatched else progress)


def _warn_of_ignored(options: Namespace, objective: Objective) -> None:
    """Under a loss that levels off, giving up a whole kind of measurement is a minimum like any other."""
    if options.loss in (None, "huber") or not options.iterations:
        return
    for name, cost in objective.cost_functions.items():
        if isinstance(cost, RobustCostFunction):
            squares = cost.cost_function.weighted_error().reshape(-1, cost.dim()).square().sum(1)
            if 2 * (beyond := int((squares > cost.log_loss_radius.tensor.exp()).sum())) > len(squares):
                warn(
                    f"{beyond:,} of {len(squares):,} {name} end beyond the scale of the loss, which all but ignores "
                    "them. Unless they are false, start from a solution under --loss huber, or raise --loss-scale."
                )


def _rejected(data: Data, objective: Objective, info: Any) -> dict[str, np.ndarray]:
    """After graduated non-convexity, a mask over each kind of measurement, in the file's order."""
    outliers = {name: ~mask[0].cpu().numpy() for name, mask in getattr(info, "inliers", {}).items()}
    if not outliers:
        return {}
    if isinstance(data, io.PoseGraph):
        if "edges" in outliers and "odometry" in objective.cost_functions:
            every = np.zeros(len(data.edges), bool)
            every[~data.odometry] = outliers["edges"]
            outliers["edges"] = every
        return outliers
    every = np.zeros(len(data.observations), bool)
    for cameras, rows in data._groups():
        every[rows] = outliers.get("reprojections" + cameras.suffix, False)
    return {"observations": every}


def _save(options: Namespace, data: Data, solution: Data, rejected: dict[str, np.ndarray], costs: Any) -> None:
    if options.output is not None:
        io.write(options.output, solution, format=options.format)
    if options.plot is not None:
        from solver.plot._report import picture_format, report

        title = os.path.basename(os.path.abspath(options.file))
        picture = report(data, solution, rejected.get("edges"), costs, title, picture_format(options.plot))
        write_file(options.plot, [picture])


def _summary(options: Namespace, data: Data, result: dict[str, Any], reason: str, rejected: dict[str, Any]) -> str:
    if result["status"] == "MAX_ITERATIONS":
        reason = "raise --iterations to go on"
    rows = {
        "problem": repr(data),
        "start": result.get("init"),
        "cost": f"{result['initial_cost']:.9g} -> {result['final_cost']:.9g}",
        "status": f"{result['status']} ({reason})",
        "iterations": f"{result['iterations']} in {result['solve_seconds']:.3g} s",
        "rejected": ", ".join(f"{mask.sum():,} of {len(mask):,} {name}" for name, mask in rejected.items()),
        "wrote": ", ".join(path for path in (options.output, options.plot) if path is not None),
    }
    return "\n".join(f"{name:11}{text}" for name, text in rows.items() if text)
