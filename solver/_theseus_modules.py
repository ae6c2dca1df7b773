"""The names of Theseus's files, as modules that hold the public names of their package."""

from __future__ import annotations

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any

# Each is listed after its parent. Some are files here too, which lack a name that Theseus has in them.
MODULES = {
    "solver": "theseus_layer",
    "solver.core": "cost_function variable vectorizer",
    "solver.geometry": "lie_group_check point_types se2 se3 so2 so3 utils vector",
    "solver.optimizer": "dense_linearization manifold_gaussian sparse_linearization",
    "solver.optimizer.linear": "baspacho_sparse_solver cholmod_sparse_solver dense_solver lu_cuda_sparse_solver",
    "solver.optimizer.nonlinear": "dogleg gauss_newton levenberg_marquardt nonlinear_optimizer trust_region",
    "solver.embodied": """
        collision.collision collision.eff_obj_contact collision.signed_distance_field kinematics.kinematics_model
        measurements measurements.between measurements.moving_frame_between measurements.reprojection
        misc misc.local_cost_fn
        motionmodel motionmodel.double_integrator motionmodel.misc motionmodel.quasi_static_pushing_planar""",
}


def _public(package: ModuleType, path: str, name: str) -> Any:
    if name not in package.__all__:
        raise AttributeError(f"module {path!r} has no attribute {name!r}")
    return getattr(package, name)


def provide(package: str, *names: str) -> None:
    """Makes each name importable below the package, and reachable from it as an attribute."""
    for path in (f"{package}.{name}" for name in names):
        parent, _, last = path.rpartition(".")
        if (module := sys.modules.get(path)) is None:
            module = sys.modules[path] = module_from_spec(ModuleSpec(path, None))
            vars(module)["__all__"] = sys.modules[package].__all__
        vars(module)["__getattr__"] = partial(_public, sys.modules[package], path)
        setattr(sys.modules[parent], last, module)


def install() -> None:
    for package, names in MODULES.items():
        provide(package, *names.split())
