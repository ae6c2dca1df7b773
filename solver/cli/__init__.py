"""The command line: `solver solve FILE`."""

from __future__ import annotations

import argparse
import json
import sys
import time

import torch

from solver import io
from solver.optimizer.nonlinear import LevenbergMarquardt


def main() -> int:
    parser = argparse.ArgumentParser(prog="solver")
    solve = parser.add_subparsers(required=True).add_parser("solve")
    solve.add_argument("file")
    solve.add_argument("--iterations", type=int, default=200)
    solve.add_argument("--tolerance", type=float)
    solve.add_argument("--json", action="store_true")
    args = parser.parse_args()
    try:
        graph = io.read(args.file)
    except (OSError, io.FormatError) as error:
        print(f"solver: {error}", file=sys.stderr)
        return 1
    began = time.perf_counter()
    optimizer = LevenbergMarquardt(graph.objective(), max_iterations=args.iterations)
    if args.tolerance is not None:
        optimizer.set_params(abs_err_tolerance=args.tolerance, rel_err_tolerance=args.tolerance)
    with torch.no_grad():
        info = optimizer.optimize(progress_callback=lambda i, c: print(f"{i:4} {c[0]:.9g}", file=sys.stderr))
    result = {
        "initial_cost": float(info.initial_err),
        "final_cost": float(info.last_err),
        "iterations": int(info.iterations),
        "status": info.status[0].name,
        "solve_seconds": time.perf_counter() - began,
    }
    print(json.dumps(result) if args.json else info.summary())
    return 0
