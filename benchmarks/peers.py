"""Installs the peers apart from our own environment. One that cannot be built is skipped, with the reason."""

from __future__ import annotations

import functools
import os
import subprocess
import sys

from .harness import ROOT, Setup, Skipped

APT = "apt-get install g++ libsuitesparse-dev libopenblas-dev"
_CERES = "ceres-solver=2.2.0=cpu*"
_BUILD_TOOLS = ["-c", str(ROOT / "constraints.txt"), "torch", "setuptools", "wheel"]
# The arguments of each `pip install` that a module needs. Theseus's build imports torch.
_INSTALLS = {
    "casadi": [[*_BUILD_TOOLS, "numpy", "casadi==3.8.2"]],
    "gtsam": [[*_BUILD_TOOLS, "scipy", "gtsam==4.3.0"]],  # The flight's model is an example, which imports solver.
    "optimistix": [["jax==0.10.2", "optimistix==0.1.0"]],
    "poselib": [[*_BUILD_TOOLS, "numpy", "poselib==2.0.5"]],
    "sksparse": [["scikit-sparse==0.4.16"]],
    "theseus": [[*_BUILD_TOOLS, "scikit-sparse==0.4.16"], ["--no-build-isolation", "theseus-ai==0.2.3"]],
}


def _build(what: str, command: list[str]) -> None:
    print(f"  setting up {what}: {' '.join(command)}", flush=True)
    try:
        subprocess.run(command, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = (getattr(error, "stderr", None) or str(error)).strip()[-600:]
        raise Skipped(
            f"{what} could not be built. The peers need `{APT}`, and Ceres needs micromamba.\n{reason}"
        ) from None


@functools.cache
def python_with(setup: Setup, module: str) -> str:
    """The peers' Python, once `module` is installed there."""
    python = setup.peers_venv / "bin/python"
    if not python.exists():
        _build("the peers' environment", [sys.executable, "-m", "venv", str(setup.peers_venv)])
    probe = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({module!r}) is None)"
    if subprocess.run([python, "-c", probe]).returncode:
        for arguments in _INSTALLS[module]:
            _build(module, [str(python), "-m", "pip", "install", "-q", *arguments])
    return str(python)


def ceres(setup: Setup) -> str:
    prefix, source = setup.ceres_driver.parent, setup.program("ceres_driver.cc")
    if not setup.ceres_driver.exists() or setup.ceres_driver.stat().st_mtime < os.path.getmtime(source):
        if not (prefix / "include/ceres").exists():
            _build("Ceres", ["micromamba", "create", "-qy", "-p", str(prefix), "-c", "conda-forge", _CERES])
        flags = ["-O3", "-march=native", "-DNDEBUG", "-DGLOG_USE_GLOG_EXPORT", "-std=c++17"]
        flags += [f"-I{prefix}/include", f"-I{prefix}/include/eigen3", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib"]
        output = ["-o", str(setup.ceres_driver), "-lceres", "-lglog", "-lpthread"]
        _build("the Ceres driver", [os.environ.get("CXX", "g++"), *flags, source, *output])
    return str(setup.ceres_driver)
