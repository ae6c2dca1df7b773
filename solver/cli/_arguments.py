"""The command line's options."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Sequence

from solver import __version__, io
from solver.io._building import LOSSES
from solver.io._bundle import HELD
from solver.io._files import FORMATS
from solver.io._pose_graph import STARTS
from solver.io._records import NOISES
from solver.optimizer.nonlinear import Dogleg, GaussNewton, LevenbergMarquardt

OPTIMIZERS = {"lm": LevenbergMarquardt, "gn": GaussNewton, "dogleg": Dogleg}
_LONG_NAMES = {"levenberg-marquardt": "lm", "gauss-newton": "gn"}


def _number(kind: type, *, positive: bool = False) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not 0 <= value < math.inf or (positive and value == 0):
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} {'above 0' if positive else 'of 0 or more'}")
        return value

    return convert


def parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="solver", description="Differentiable nonlinear least squares for PyTorch.")
    parser.add_argument("--version", action="version", version=f"solver {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="show versions, native extensions and GPUs")
    purpose = "optimise a pose graph or a bundle adjustment problem"
    solve = commands.add_parser("solve", help=purpose, description=f"{purpose.capitalize()}.")
    solve.add_argument(
        "file", metavar="FILE", help="a g2o, TORO, iSAM, BAL or Bundler file, perhaps compressed, or a COLMAP folder"
    )

    add = solve.add_argument_group("output").add_argument
    add("-o", "--output", metavar="OUT", help="write the solution, whole or not at all; .gz and .bz2 compress it")
    add("--format", choices=FORMATS, help="the format of OUT (default: from its name, else that of FILE)")
    add("--plot", metavar="OUT.png", help="draw the result and the convergence; also .svg and .pdf")
    add("--json", action="store_true", help="print one JSON object in place of the summary")
    add("-q", "--quiet", action="store_true", help="show no progress and no summary")

    add = solve.add_argument_group("problem").add_argument
    add(
        "--init",
        choices=STARTS,
        default="auto",
        help="a pose graph's start (default: auto, the cheapest of file, aligned and chordal)",
    )
    add("--loss", choices=["none", *LOSSES], type=str.lower, default="none", help="a robust loss; gnc rejects outliers")
    add(
        "--loss-scale",
        metavar="S",
        type=_number(float, positive=True),
        help="the weighted error, in sigmas or pixels, at which the loss sets in (default: the 99%% quantile)",
    )
    add(
        "--trust-odometry",
        action=argparse.BooleanOptionalAction,
        help="spare the edges between consecutive poses from the loss (default: only with gnc)",
    )
    add("--hold", choices=HELD, default="nothing", help="camera parameters to keep as they are (default: nothing)")
    add("--hold-rigs", action="store_true", help="keep the cameras' poses in their rigs as they are")

    add = solve.add_argument_group("solver").add_argument
    add(
        "--optimizer",
        choices=OPTIMIZERS,
        type=lambda name: _LONG_NAMES.get(name.lower(), name.lower()),
        default="lm",
        help="Levenberg-Marquardt (default), Gauss-Newton or dogleg",
    )
    add("--iterations", metavar="N", type=_number(int), default=200, help="the most iterations (default: 200)")
    add("--tolerance", metavar="T", type=_number(float), help="the absolute and relative change at which to stop")
    add("--device", default="cpu", help="such as cpu (default) or cuda")
    add("--dtype", choices=["float32", "float64"], default="float64", help="the precision (default: float64)")

    add = solve.add_argument_group("input").add_argument
    add("--noise", choices=NOISES, help="what the matrices of ODOMETRY, LANDMARK and TORO's edges are")
    add("--skip-unknown", action="store_true", help="leave out records of unknown kinds, with a warning")
    add(
        "--max-bytes",
        metavar="N",
        type=_number(int, positive=True),
        default=io.MAX_BYTES,
        help=f"the most that a file may hold once decompressed (default: {io.MAX_BYTES >> 30} GiB)",
    )

    options = parser.parse_args(arguments)
    if options.command == "solve":
        options.loss = None if options.loss == "none" else options.loss
        if options.loss is None and options.loss_scale is not None:
            solve.error("--loss-scale needs --loss")
        if options.output is None and options.format is not None:
            solve.error("--format needs -o")
    return options
