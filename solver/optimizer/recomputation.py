"""Refuses a solve that a checkpoint repeats in the backward pass, if it would not repeat the forward pass.

Variables keep their values between calls. So a repeated call that leaves one out finds what a later call, or its own
first run, has left there, and gives a wrong gradient.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NoReturn
from weakref import WeakKeyDictionary

import torch

from solver._torch import in_backward
from solver.core import Objective
from solver.core import _access as access

# The memory of the last solve's results. Unlike their tensors it holds no graph, and it outlasts a `detach`.
_results: WeakKeyDictionary[Objective, set[torch.UntypedStorage]] = WeakKeyDictionary()
_input_names: WeakKeyDictionary[Objective, tuple[str, ...]] = WeakKeyDictionary()  # Of the last call of a layer.


def note_results(objective: Objective) -> None:
    _results[objective] = {variable.tensor.untyped_storage() for variable in objective.optim_vars.values()}


def check_start(objective: Objective) -> None:
    """Refuses a repeated solve that would start from an earlier result. Call it before a solve."""
    if in_backward() and torch.is_grad_enabled():
        fixed, results = access.fixed(objective), _results.get(objective, ())
        for name, variable in objective.optim_vars.items():
            if variable.tensor.untyped_storage() in results and not (variable in fixed and fixed[variable].all()):
                _refuse(f"{name!r} now holds a solution, and no longer its start")


def check_inputs(objective: Objective, names: Collection[str]) -> None:
    """Refuses a repeated call that leaves out data which has been replaced. Call it before assigning inputs."""
    if not (in_backward() and torch.is_grad_enabled()):
        _input_names[objective] = tuple(names)
        return
    for name in _input_names.get(objective, ()):
        if name not in names and (name in objective.aux_vars or name in access.indices(objective)):
            _refuse(f"a later call has overwritten {name!r}")
    # A start that is given may well be the last result.
    others = (variable for name, variable in objective.optim_vars.items() if name not in names)
    _results[objective] = {variable.tensor.untyped_storage() for variable in others} & _results.get(objective, set())


def _refuse(cause: str) -> NoReturn:
    raise RuntimeError(
        f"A solve is being repeated in the backward pass, as by torch.utils.checkpoint, but {cause}. Within the "
        "checkpointed function, pass the start of every optimisation variable, and all data that changes between "
        "calls, to the layer or to objective.update."
    )
