"""Builds the extensions in place, and then tests, times and sanitizes the CUDA kernels on a GPU.

    python3 tests/cuda/check.py [build] [test] [benchmark] [sanitize] [--pretend]

Without a step, it makes all four. It downloads nothing and reads no data file. A step that fails does not stop the
later ones, unless it is the build. With --pretend it rehearses the tests and the benchmark without a GPU.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "cuda"]
# Between them these reach every kernel.
SANITIZED = ["tests/cuda/test_sparse.py", "tests/cuda/test_program.py"]
SANITIZED += ["-k", "(awkward and (lists or panels)) or tall_costs or many_groups or top_begins or opcode or rows"]


def run(command, seconds, folder=ROOT, **environment):
    """The outcome, in a word or two."""
    try:
        done = subprocess.run(command, cwd=folder, env=os.environ | environment, timeout=seconds)
    except subprocess.TimeoutExpired:
        return f"FAILED: not done in {seconds} s"
    return f"FAILED: exit status {done.returncode}" if done.returncode else "passed"


def build():
    folder = ROOT / "build" / "gpu"  # Away from pyproject.toml, which an older setuptools cannot read.
    folder.mkdir(parents=True, exist_ok=True)
    for name in "setup.py", "csrc", "solver":
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(Path("..", "..", name))
    flags = f"-lineinfo {os.environ.get('NVCC_APPEND_FLAGS', '')}"  # For the sanitizer's reports and for profilers.
    command = [sys.executable, "setup.py", "-q", "build_ext", "--inplace", "--force"]
    return run(command, 900, folder, SOLVER_BUILD="all", NVCC_APPEND_FLAGS=flags)


def test():
    return run([*PYTEST, "tests/cuda"], 400, SOLVER_REQUIRE_GPU="1")


def benchmark():
    return run([sys.executable, "-u", "-m", "benchmarks.gpu"], 400)


def sanitize():
    beside_nvcc = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    if not (program := shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=beside_nvcc)):
        return "not run: compute-sanitizer was not found"
    # By default it gives up if CUDA has not started in ten seconds, which importing torch can take. Our own calls to
    # CUDA are all checked, and a harmless error inside torch's must not fail the run.
    options = ["--launch-timeout", "180", "--report-api-errors", "no"]
    options += ["--error-exitcode", "1", "--kernel-name", "kns=solver"]
    # Torch's caching allocator would hide overruns inside its large blocks.
    environment = {"SOLVER_REQUIRE_GPU": "1", "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    outcomes = {
        tool: run([program, "--tool", tool, *options, *PYTEST, *SANITIZED], 280, **environment)
        for tool in ("memcheck", "racecheck")
    }
    return "; ".join(f"{tool} {outcome}" for tool, outcome in outcomes.items())


def pretend_test():
    """The kernels' own tests gain nothing from the pretend device, and two tests need CUDA itself."""
    files = [f"tests/cuda/test_{name}.py" for name in ("layer", "features", "counts", "loading")]
    return run([*PYTEST, *files, "-k", "not spellings and not GaussNewton"], 1800, SOLVER_PRETEND_GPU="1")


def pretend_benchmark():
    code = "from tests.cuda.pretend import DEVICE; from benchmarks import gpu; gpu.main(%r, DEVICE)"
    print("These times are those of the emulation, and say nothing of a GPU.", flush=True)
    return run([sys.executable, "-c", code % ["--small", "--repeats", "1"]], 1800)


def require_gpu():
    needed = ["torch", "numpy", "scipy", "pybind11", "setuptools", "pytest"]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}; install them, or use another Python.")
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("Torch finds no GPU. To rehearse without one, pass --pretend.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("steps", nargs="*")
    parser.add_argument("--pretend", action="store_true")
    arguments = parser.parse_args()
    steps = {"build": build, "test": test, "benchmark": benchmark, "sanitize": sanitize}
    if arguments.pretend:
        steps = {"test": pretend_test, "benchmark": pretend_benchmark}
    if unknown := set(arguments.steps) - set(steps):
        parser.error(f"the steps are {list(steps)}, not {sorted(unknown)}")
    if not arguments.pretend:
        require_gpu()
    lines = []
    for name in [name for name in steps if name in (arguments.steps or steps)]:
        print(f"\n==== {name}", flush=True)
        began = time.monotonic()
        outcome = steps[name]()
        lines.append(f"{name:10} {time.monotonic() - began:5.0f} s  {outcome}")
        if name == "build" and "FAILED" in outcome:
            break
    print("\n====", *lines, sep="\n")
    sys.exit(any("FAILED" in line for line in lines))


if __name__ == "__main__":
    main()
