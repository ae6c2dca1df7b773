"""Builds csrc/cuda for the host against the shim, and makes it serve CPU tensors in the GPU's place.

`python -m tests.cuda.host` only builds. With AddressSanitizer preloaded, or `--sanitize`, the build is instrumented.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

ROOT = Path(__file__).parents[2]
KERNELS, SHIM = ROOT / "csrc" / "cuda", Path(__file__).parent / "shim"
COMPILER = os.environ.get("CXX", "g++")
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]


def build(sanitize):
    import pybind11

    headers = ("common/buffer.h", "cholesky/layout.h", "program/instruction.h", "program/lookup.h")
    shared = [ROOT / "csrc" / name for name in headers]
    inputs = sorted([*KERNELS.iterdir(), *SHIM.iterdir(), *shared])
    flags = "-std=c++17 -fPIC -fvisibility=hidden -fno-strict-aliasing -Wall -Wno-unknown-pragmas"
    flags = [*flags.split(), "-DSOLVER_CUDA_MEMORY=kCpu", f"-I{SHIM}", f"-I{KERNELS.parent}"]
    flags += [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
    recipe = repr([COMPILER, flags, SANITIZERS, pybind11.__version__, [path.read_bytes() for path in inputs]])
    folder = ROOT / "build" / "cuda-host" / hashlib.sha256(recipe.encode()).hexdigest()[:12]
    folder.mkdir(parents=True, exist_ok=True)

    def make(target, *arguments):
        if not target.exists():
            subprocess.run([COMPILER, *arguments, "-o", f"{target}.part"], check=True)
            os.replace(f"{target}.part", target)
        return target

    def compile_one(source):
        if source.name == "module.cpp":  # Slow to compile and without kernels, so both builds share it.
            return make(folder / "module.o", *flags, "-O0", "-c", source)
        options = ["-O1", *SANITIZERS] if sanitize else ["-O2"]
        return make(folder / f"{source.stem}-{sanitize:d}.o", *flags, *options, "-x", "c++", "-c", source)

    with open(folder / "lock", "w") as lock, ThreadPoolExecutor(2) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        objects = list(pool.map(compile_one, [path for path in inputs if path.suffix in (".cpp", ".cu")]))
        return make(folder / f"host-{sanitize:d}.so", "-shared", *objects, *(SANITIZERS if sanitize else []))


@functools.cache
def load():
    """The extension, and the shim's controls."""
    path = build(sanitize=hasattr(ctypes.CDLL(None), "__asan_init"))
    spec = importlib.util.spec_from_file_location("host._cuda_native", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module, ctypes.CDLL(str(path))


class Event:
    """The emulated device has its own clock, which counts a millisecond for each launch."""

    def __init__(self, device):
        self.launches = load()[1].shim_launches()

    def elapsed_time(self, later):
        return float(later.launches - self.launches)


@contextlib.contextmanager
def serving(seed=0):
    """Within this, CPU tensors take the CUDA back end's path, with threads and blocks in the seed's order."""
    import torch

    from solver import _cuda

    module, shim = load()
    shim.shim_seed(seed)
    stream = SimpleNamespace(device=torch.device("cpu"), device_index=0, cuda_stream=0)
    replacements = {
        "extension": lambda: module,
        "serves": lambda device: device == stream.device,
        "mark": Event,
        "queue": lambda device: contextlib.nullcontext(module.Queue(stream)),
    }
    launches, deterministic = shim.shim_launches(), torch.are_deterministic_algorithms_enabled()
    torch._C._set_deterministic_algorithms(True)  # For its side effect: new tensors start as NaN.
    try:
        with mock.patch.multiple(_cuda, **replacements):
            yield stream.device
    finally:
        torch._C._set_deterministic_algorithms(deterministic)
    assert shim.shim_launches() > launches, "no kernel ran"


@contextlib.contextmanager
def without_barrier(file, line):
    shim = load()[1]
    shim.shim_remove_barrier(file.encode(), line)
    try:
        yield
    finally:
        shim.shim_remove_barrier(b"", 0)


if __name__ == "__main__":
    print(build("--sanitize" in sys.argv))
