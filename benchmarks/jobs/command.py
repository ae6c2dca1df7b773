"""The command line, in a process that has run it before."""

from __future__ import annotations

import contextlib
import io
import json

from solver import cli

from ..harness import Result


def again(arguments: list[str]) -> Result:
    """The second of two runs. It builds and analyses the problem anew, and finds its residual already traced."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        for _ in range(2):
            if cli.main(arguments):
                raise RuntimeError(f"solver {' '.join(arguments)} failed")
    return json.loads(printed.getvalue().splitlines()[-1])
