"""What this installation has."""

import importlib
import importlib.metadata
import importlib.util
import platform

import torch

import solver
from solver import _cuda

_EXTENSIONS = {
    "residual programs": "solver._program._native",
    "block Cholesky": "solver._sparse._native",
    "text scanner": "solver.io._native",
}
# Distribution: module, and what it is for.
_OPTIONAL = {
    "matplotlib": ("matplotlib", "plots"),
    "pymetis": ("pymetis", "nested-dissection ordering"),
    "scikit-sparse": ("sksparse", "CholmodSparseSolver"),
    "urdfdom-py": ("urdf_parser_py", "URDF files"),
}


def describe() -> str:
    """Versions, native extensions, GPUs and optional packages, one on each line."""
    rows = {
        "solver": solver.__version__,
        "Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}",
        "torch": f"{torch.__version__}, {torch.get_num_threads()} threads",
        **{name: _version(name) for name in ("numpy", "scipy")},
        **{name: _cpu_extension(module) for name, module in _EXTENSIONS.items()},
        "CUDA kernels": _cuda_extension(),
        **_gpus(),
    }
    for name, (module, purpose) in _OPTIONAL.items():
        rows[name] = f"{_version(name) if importlib.util.find_spec(module) else 'not installed'} ({purpose})"
    width = max(map(len, rows))
    return "\n".join(f"{name:{width}}  {value}" for name, value in rows.items())


def _version(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "installed"


def _missing(error: ImportError, needs: str) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"not built (needs {needs} when the package is installed)"
    return f"built, but does not load: {error}"


def _cpu_extension(module: str) -> str:
    try:
        native = importlib.import_module(module)
    except ImportError as error:
        return _missing(error, "a C++ compiler")
    return f"built, using the {native.isa()} instruction set" if hasattr(native, "isa") else "built"


def _cuda_extension() -> str:
    try:
        native = _cuda.extension()
    except ImportError as error:
        return _missing(error, "nvcc")
    architectures = ", ".join(f"sm_{number // 10}" for number in native.ARCHITECTURES)
    return f"built with CUDA {native.RUNTIME // 1000}.{native.RUNTIME % 1000 // 10} for {architectures}"


def _gpus() -> dict[str, str]:
    if not torch.cuda.is_available():
        return {"GPU": "none that torch can use"}
    rows = {}
    for index in range(torch.cuda.device_count()):
        status = _cuda.obstacle(index) or "the kernels load"
        major, minor = torch.cuda.get_device_capability(index)
        rows[f"cuda:{index}"] = f"{torch.cuda.get_device_name(index)}, sm_{major}{minor}: {status}"
    return rows
