"""Direct loss minimisation: the gradient as a difference between the solution and one nudged by the loss."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from solver import _program as program
from solver import _sparse as sparse

from ..context import solving
from ..evaluate.native import NativeKernel
from ..evaluate.problem import Problem
from ..host import to_device
from ..minimize.levenberg_marquardt import INITIAL_DAMPING, LevenbergMarquardt
from ..minimize.loop import iterate
from ..minimize.model import Model
from ..minimize.state import Learnable, MinimizerOptions, Summary, Tolerances
from ..plan import Values, detached
from .implicit import settled, without_failures

_STEPS_TO_MINIMUM = 20  # The optimizers' default limit.


def _partial_derivatives(output: Tensor, inputs: Sequence[Tensor]) -> Sequence[Tensor | None]:
    """∂output/∂inputs with the other inputs held, even where one was computed from another."""
    nodes = {x.grad_fn for x in inputs if x.grad_fn is not None}
    hooks = [node.register_prehook(lambda grads: (None,) * len(grads)) for node in nodes]
    try:
        return torch.autograd.grad(output, inputs, retain_graph=True, allow_unused=True)
    finally:
        for hook in hooks:
            hook.remove()


@dataclass(frozen=True, eq=False)
class _PerturbedProblem:
    problem: Problem  # Without its data, which autograd keeps.
    solver: sparse.Solver
    epsilon: float
    captured: tuple[Tensor, ...]  # What eager kernels capture. They read it themselves, so it cannot be replaced.
    cost: Tensor
    kept: Tensor  # bool (B,). The others only repeat one of these, and even a zero cotangent nudges them.

    def step(self, problem: Problem, values: Values, cotangents: Sequence[Tensor]) -> Tensor:
        """One Gauss-Newton step on cost + ‖εx − cotangent/2‖², the norm being over stored entries."""
        model, pulls, added = Model.at(problem, values), [], []
        for x, g, storage in zip(values, cotangents, problem.storage_jacobians(values)):
            pull = self.epsilon * (g - 2 * self.epsilon * x).flatten(2)
            pulls.append(pull if storage is None else (storage * pull[..., None]).sum(2))
            added.append(torch.ones_like(pull) if storage is None else storage.square().sum(2))
        pull, stretch = (torch.cat([part.flatten(1) for part in parts], dim=1) for parts in (pulls, added))
        factor = self.solver.factor(model.jacobian, 2 * self.epsilon**2 * stretch, model.active)
        return factor.solve(pull + model.descent)

    def check_unchanged(self, problem: Problem, values: Values) -> None:
        costs: list[Tensor] = []
        read = {id(x) for x in program.captured_by(lambda: costs.append(problem.cost(values)))}
        if not (read >= set(map(id, self.captured)) and torch.allclose(costs[0], self.cost, equal_nan=True)):
            raise RuntimeError(
                "backward_mode='dlm' evaluates residuals again in the backward pass, and one on the eager path no "
                "longer computes what it did. Pass what changes between calls as an auxiliary variable, or use "
                "backward_mode='implicit'."
            )


def _inputs(problem: Problem) -> list[Tensor]:
    return [*problem.data, *(x for k in problem.kernels if isinstance(k, NativeKernel) for x in k.extras)]


def _with_inputs(problem: Problem, inputs: Sequence[Tensor]) -> Problem:
    rest = iter(inputs[len(problem.data) :])
    kernels = tuple(
        replace(k, captured=(), extras=tuple(next(rest) for _ in k.extras)) if isinstance(k, NativeKernel) else k
        for k in problem.kernels
    )
    return replace(problem, data=tuple(inputs[: len(problem.data)]), kernels=kernels)


class _Dlm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, perturbed: _PerturbedProblem, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.perturbed = perturbed
        ctx.save_for_backward(*tensors[: len(tensors) - len(perturbed.captured)])
        return tuple(x.clone() for x in tensors[: len(perturbed.problem.plan.variable_blocks)])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        perturbed, variable_blocks = ctx.perturbed, len(cotangents)
        leaves = [x.detach() for x in ctx.saved_tensors]
        values, problem = tuple(leaves[:variable_blocks]), _with_inputs(perturbed.problem, leaves[variable_blocks:])
        with solving(values[0].device):
            if not problem.native:
                perturbed.check_unchanged(problem, values)
            step = perturbed.step(problem, values, cotangents)
            needed = ctx.needs_input_grad[1:]
            wanted = [x.requires_grad_() for x, need in zip([*leaves, *perturbed.captured], needed) if need]
            with torch.enable_grad():
                difference = (problem.cost(values) - problem.cost(problem.retract(values, step))) * perturbed.kept
                # The point itself needs a gradient only for the bounds and fixed values that hold it.
                direct = sum((x * g).sum() for x, g in zip(values, cotangents))
                found = iter(_partial_derivatives(difference.sum() / perturbed.epsilon + direct, wanted))
        return None, *(next(found) if need else None for need in needed)


def dlm(summary: Summary, start: Values, solver: sparse.Solver, epsilon: float) -> Values:
    problem, values, _ = settled(summary, start, solver)
    if problem.bounds:
        problem = replace(problem, bounds=program.map_leaves(Tensor.detach, problem.bounds))
    inputs = _inputs(problem)
    bare, costs = _with_inputs(problem, [x.detach() for x in inputs]), []
    still = detached(values)
    with torch.no_grad():
        captured = program.captured_by(lambda: costs.append(bare.cost(still)))
    perturbed = _PerturbedProblem(bare, solver, epsilon, captured, costs[0], to_device(~summary.failed, costs[0]))
    attached = _Dlm.apply(perturbed, *values, *inputs, *captured)
    return without_failures(summary, attached)


@torch.no_grad()
def minimum_near(summary: Summary, solver: sparse.Solver) -> Values:
    """Where to take `dlm` after a search without derivatives, since it divides any slope that is left by its ε.

    A minimum at which J has lost a part lies on a kink, as that of |r|² does. Of that, only the bounds are taken.
    """
    problem, epsilon = summary.problem, torch.finfo(solver.dtype).eps
    options = MinimizerOptions(LevenbergMarquardt(epsilon), Tolerances(0.0, epsilon, True), _STEPS_TO_MINIMUM)
    found = iterate(problem, summary.values, options, Learnable(damping=INITIAL_DAMPING), solver).values
    before, after = (Model.at(problem, values).diagonal for values in (summary.values, found))
    taken = (2 * after >= before).all(1, keepdim=True).expand_as(after)
    if problem.bounds:
        taken = taken | problem.bounds.held(found, after)
    return tuple(map(torch.where, [block.part(taken) for block in problem.plan.variable_blocks], found, summary.values))
