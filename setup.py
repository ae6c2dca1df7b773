"""Builds the native extensions; everything else about the package is in pyproject.toml.

SOLVER_BUILD        The extensions that must build, from "program,cholesky,text,cuda", or "all" or "none". Without it,
                    each is built where its compiler is found, and the library takes slower paths for the others.
SOLVER_CUDA_ARCHS   Compute capabilities to compile for, such as "80,90" or "8.6", or "all" for the common ones, as
                    under cibuildwheel. The default, "native", is this machine's GPUs, or the oldest if it has none.
SOLVER_WERROR       If 1, warnings in the CUDA extension are errors.
CUDA_HOME           Where to find bin/nvcc, in place of the PATH.
"""

import ctypes
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from pathlib import Path

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension
from setuptools import setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

MODULES = {
    "program": "solver._program._native",
    "cholesky": "solver._sparse._native",
    "text": "solver.io._native",
    "cuda": "solver._cuda_native",
}
REQUIRED = os.environ.get("SOLVER_BUILD") or None
STRICT = os.environ.get("SOLVER_WERROR") == "1"
COMMON_ARCHITECTURES = (70, 75, 80, 90, 100, 120)  # Code for x0 also runs on x6, x9 and the like.


def extension(name: str) -> Pybind11Extension:
    flags = ["-O3", "-fno-math-errno", "-ffp-contract=fast", "-Wall", "-Wno-psabi"]
    depends = glob(f"csrc/{name}/*") + glob("csrc/common/*.h")
    if name == "cuda":
        flags = ["-O2", "-Wall", *["-Werror"] * STRICT]
        depends += ["csrc/cholesky/layout.h", "csrc/program/instruction.h", "csrc/program/lookup.h"]
    return Pybind11Extension(
        MODULES[name],
        sorted(glob(f"csrc/{name}/*.cpp")),
        depends=sorted(depends),
        include_dirs=["csrc"],
        cxx_std=17,
        extra_compile_args=flags,
        optional=REQUIRED is None,
    )


def find_nvcc() -> str | None:
    if home := os.environ.get("CUDA_HOME"):
        return shutil.which("nvcc", path=os.path.join(home, "bin"))
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def nvcc(*arguments: str) -> str:
    """Runs nvcc, and gives what it printed. Setuptools forgives an optional extension its CompileError."""
    program = find_nvcc()
    if program is None:
        raise CompileError("nvcc was not found; put it on the PATH, or set CUDA_HOME to the CUDA toolkit's folder")
    try:
        done = subprocess.run([program, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    except OSError as error:
        raise CompileError(f"{program} could not be run: {error}") from None
    if done.returncode:
        raise CompileError(f"nvcc {' '.join(arguments)} failed:\n{done.stdout}")
    return done.stdout


def capabilities_present() -> list[int]:
    """Those of this machine's GPUs, such as 86, from the driver."""
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
    except OSError:
        return []
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []

    def attribute(number: int, ordinal: int) -> int:
        device, value = ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    major, minor = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.
    return [10 * attribute(major, ordinal) + attribute(minor, ordinal) for ordinal in range(count.value)]


def architectures() -> list[int]:
    wanted = os.environ.get("SOLVER_CUDA_ARCHS") or ("all" if os.environ.get("CIBUILDWHEEL") else "native")
    known = sorted({int(number) for number in re.findall(r"sm_(\d+)", nvcc("--list-gpu-code"))})
    common = [number for number in COMMON_ARCHITECTURES if number in known]
    if wanted == "all":
        return common
    if wanted == "native":  # A GPU that is newer than nvcc runs the PTX.
        usable = [present for present in capabilities_present() if present >= common[0]]
        return sorted({max(number for number in known if number <= present) for present in usable}) or common[:1]
    words = re.findall(r"[^,; ]+", wanted.replace(".", ""))
    if not words or any(word not in map(str, known) for word in words):
        raise CompileError(f"SOLVER_CUDA_ARCHS is {wanted!r}; this nvcc knows {known}, or say 'native' or 'all'")
    return sorted(set(map(int, words)))


def architecture_flags() -> list[str]:
    """Machine code for each architecture, and PTX of the oldest, which the driver can compile for any newer one."""
    numbers = architectures()
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    return flags + [f"-gencode=arch=compute_{number},code=compute_{number}" for number in numbers[:1]]


def runtime_library() -> str:
    """The static CUDA runtime, which loads the driver only when first called. nvcc may be a wrapper, so ask it."""
    steps = nvcc("-dryrun", "-o", "unused", "unused.cu")
    tops = re.findall(r"^#\$ TOP=(.+)$", steps, re.MULTILINE)
    folders = re.findall(r'-L([^"\s]+)', steps) + [f"{top}/{name}" for top in tops for name in ("lib64", "lib")]
    for folder in folders + glob("/usr/lib/*-linux-gnu"):
        if (library := Path(folder, "libcudart_static.a")).exists():
            return str(library)
    raise CompileError(f"libcudart_static.a is in none of {folders}; install the CUDA runtime's development files")


class Build(build_ext):
    def build_extension(self, ext: Pybind11Extension) -> None:
        if ext.name == MODULES["cuda"]:
            self.force = True  # The architectures may have changed, which no time stamp shows.
            ext.extra_objects = [*self.compile_kernels(), runtime_library()]
            ext.libraries = ["dl", "rt", "pthread"]
            ext.extra_link_args = ["-Wl,--exclude-libs,ALL"]  # Keeps our runtime and torch's apart.
        super().build_extension(ext)

    def compile_kernels(self) -> list[str]:
        flags = ["-std=c++17", "-O3", "-Icsrc", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall", *architecture_flags()]
        flags += ["-Werror=all-warnings", "-Xcompiler=-Werror"] * STRICT
        folder = Path(self.build_temp, "kernels")
        folder.mkdir(parents=True, exist_ok=True)

        def compile_one(source: str) -> str:
            target = str(folder / f"{Path(source).stem}.o")
            print(nvcc(*flags, "-c", source, "-o", target), end="")
            return target

        with ThreadPoolExecutor(os.cpu_count()) as pool:
            return list(pool.map(compile_one, sorted(glob("csrc/cuda/*.cu"))))


if REQUIRED is None:
    names = [name for name in MODULES if name != "cuda" or (os.name == "posix" and find_nvcc())]
elif REQUIRED == "all":
    names = list(MODULES)
else:
    names = [name for name in REQUIRED.replace(" ", "").split(",") if name != "none"]
if unknown := set(names) - set(MODULES):
    raise SystemExit(f"SOLVER_BUILD names {sorted(unknown)}; choose from {list(MODULES)}, 'all' or 'none'.")
ParallelCompile().install()
setup(ext_modules=[extension(name) for name in MODULES if name in names], cmdclass={"build_ext": Build})
