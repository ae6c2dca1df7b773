"""Runs one seeded program on Theseus and on `solver`. A program takes the library, and returns nested results."""

import enum
import importlib
import os
import warnings

import numpy as np
import pytest
import torch

import solver

REQUIRED = os.environ.get("SOLVER_REQUIRE_THESEUS")
theseus = importlib.import_module("theseus") if REQUIRED else pytest.importorskip("theseus")
# For small rotations Theseus is off by up to 1e-6. Moving the points at which it switches formulas mends that.
theseus.set_global_params({"se2_d_near_zero_eps_float64": 1e-2})
importlib.import_module("torchlie").set_global_params(
    {"so3_near_zero_eps_float64": 1e-7, "so3_d_near_zero_eps_float64": 1e-5}
)

GROUPS = ["Vector", "Point2", "Point3", "SO2", "SE2", "SO3", "SE3"]
DOF = {"Vector": 4, "Point2": 2, "Point3": 3, "SO2": 1, "SE2": 3, "SO3": 3, "SE3": 6}
EXACTLY = {"abs_err_tolerance": 0.0, "rel_err_tolerance": 0.0}


def plain(value):
    """`value` in terms that do not depend on the library."""
    if isinstance(value, (solver.Variable, theseus.Variable)):
        return {type(value).__name__: plain(value.tensor)}
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, dict):
        return {key: plain(part) for key, part in value.items()}
    if isinstance(value, (list, tuple, np.ndarray)):
        return [plain(part) for part in value]
    return value.item() if isinstance(value, np.generic) else value


def run(program, library, dtype=torch.float64):
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    torch.manual_seed(0)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return plain(program(library))
    except Exception as error:
        if library is solver:
            raise
        failure = f"Theseus raised {error!r}"  # It is a black box here, so its traceback is not shown.
    finally:
        torch.set_default_dtype(before)
    pytest.fail(failure, pytrace=False)


def assert_same(ours, theirs, tolerance, where="result"):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys(), where
        for key in theirs:
            assert_same(ours[key], theirs[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(theirs, list):
        assert len(ours) == len(theirs), where
        for i, pair in enumerate(zip(ours, theirs)):
            assert_same(*pair, tolerance, f"{where}[{i}]")
    elif isinstance(theirs, torch.Tensor):
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance, msg=lambda text: f"{where}: {text}")
    else:
        assert ours == theirs, where


def agree(program, tolerance=1e-9, dtype=torch.float64):
    assert_same(run(program, solver, dtype), run(program, theseus, dtype), tolerance)


def both(program, dtype=torch.float64):
    """Our result, and Theseus's."""
    return run(program, solver, dtype), run(program, theseus, dtype)


def outcome(action):
    """The class of what `action` raises, or else of what it warns of."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            action()
        except Exception as error:
            known = (NotImplementedError, RuntimeError, ValueError, type(error))
            return next(kind for kind in known if isinstance(error, kind)).__name__
    kinds = {w.category for w in caught if "Vectorization" not in str(w.message)}  # Theseus's advice to use a layer.
    return [kind.__name__ for kind in (UserWarning, RuntimeWarning) if kind in kinds]


def element(th, group, tangent, name=None):
    return getattr(th, group)(tensor=getattr(th, group).exp_map(tangent).tensor, name=name)


def random(th, group, batch=3, name=None, scale=0.7):
    return element(th, group, scale * torch.randn(batch, DOF[group]), name)


def gradients(outputs, inputs):
    """The gradients of one random projection of the outputs."""
    total = sum((y * torch.randn(y.shape)).sum() for y in outputs)
    return torch.autograd.grad(total, inputs, materialize_grads=True)
