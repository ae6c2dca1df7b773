"""What is installed on each side."""

from __future__ import annotations

from importlib import metadata

from ..harness import Result


def _installed(*names: str) -> dict[str, str]:
    return {name: found.version for name in names for found in metadata.distributions(name=name)}


def ours() -> Result:
    import solver
    from solver._sparse import _native

    return {"solver": f"{solver.__version__}, {_native.isa()}", **_installed("torch", "numpy", "scipy", "pymetis")}


def peers() -> Result:
    found = _installed("theseus-ai", "torch", "scikit-sparse", "gtsam")
    return {"torch under Theseus" if name == "torch" else name: version for name, version in found.items()}
