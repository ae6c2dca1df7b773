"""Builds the native extensions; everything else about the package is in pyproject.toml.

SOLVER_BUILD lists the extensions that must build, for example "program,cholesky", or is "none". Without it, each
extension is built where its compiler is found, and the library falls back on slower paths for those that are not.
"""

import os
from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup

MODULES = {"program": "solver.program._native", "cholesky": "solver.sparse._native"}
REQUIRED = os.environ.get("SOLVER_BUILD")


def extension(name: str) -> Pybind11Extension:
    return Pybind11Extension(
        MODULES[name],
        sorted(glob(f"csrc/{name}/*.cpp")),
        depends=sorted(glob(f"csrc/{name}/*.h") + glob("csrc/common/*.h")),
        include_dirs=["csrc"],
        cxx_std=17,
        extra_compile_args=["-O3", "-fno-math-errno", "-ffp-contract=fast", "-Wall", "-Wno-psabi"],
        optional=REQUIRED is None,
    )


names = list(MODULES) if REQUIRED is None else [name for name in REQUIRED.split(",") if name != "none"]
if unknown := set(names) - set(MODULES):
    raise SystemExit(f"SOLVER_BUILD names {sorted(unknown)}; choose from {list(MODULES)} or 'none'.")
ParallelCompile().install()
setup(ext_modules=[extension(name) for name in names])
