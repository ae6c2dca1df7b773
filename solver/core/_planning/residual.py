"""Turns a cost object into a function of tensors, which the engine can trace and map over a group.

The user's variables are never written: each call builds a stand-in for the cost, around temporary variables.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from solver._engine import Operands, Part, Terms
from solver.geometry import Manifold, Variable, no_lie_group_check
from solver.geometry._perturbation import is_flat, perturbation, translation_entries

from ..array import prototype, specimen
from ..autodiff import AutoDiffCostFunction
from ..complex_errors import ComplexError, in_parts, width_of
from ..cost_function import CostFunction
from ..function import Function
from ..structure import Signature, is_builtin, rebuild
from .grouping import kind_of


class Residual:
    """The function of every cost like `cost`. Its inputs are `slots`: distinct variables, the unknowns first."""

    def __init__(self, cost: CostFunction, slots: Sequence[Variable], relation: str | None) -> None:
        position = {id(v): i for i, v in enumerate(slots)}
        self.arguments = [position[id(v)] for v in cost._variables(True)]
        self.weight_slots = [position[id(v)] for v in cost.weight._variables(False)]
        self.dofs = [specimen(v).dof() for v in slots[: max(self.arguments, default=-1) + 1]]
        self.dim, self.relation = width_of(cost), relation
        self.states_jacobians = cost._innermost()._states_jacobians()
        # The template holds no tensors, so a graph that keeps this function alive does not keep itself alive.
        self.prototypes: list[Any] = [prototype(v) for v in slots]
        self.moves = [perturbation(p) for p in self.prototypes[: len(self.dofs)]]
        built = {id(v): p for v, p in zip(slots, self.prototypes)}
        self.template = rebuild(cost, built)
        self.name_reads: list[bool] = []
        for part in built.values():
            if isinstance(part, Function):
                vars(part)["_name_reads"] = self.name_reads
        for variable in self.prototypes:
            variable._watch_name(self.name_reads)
        self._wrapper = self._wrapper_key(cost, slots)
        self._roles = [[position[id(v)] for v in cost._innermost()._variables(optim)] for optim in (True, False)]

    def _wrapper_key(self, cost: CostFunction, slots: Sequence[Variable]) -> Hashable | None:
        """Identifies all but `err_fn`, if that is the only code of the user's and holds none of the variables."""
        inner = cost._innermost()
        if type(inner) is not AutoDiffCostFunction or self.states_jacobians:
            return None
        if self.template._innermost()._err_fn is not inner._err_fn:
            return None
        signature = Signature({id(v): i for i, v in enumerate([*slots, inner._err_fn])})
        key, kinds = signature.node(cost), [kind_of(v) for v in slots]
        builtin = signature.builtin and all(kind.builtin for kind in kinds)
        return (key, self.relation, *[kind.key for kind in kinds]) if builtin else None

    def part(self) -> Part | None:
        """`err_fn` as a function of the first slots, where it is all that can change."""
        if self._wrapper is None:
            return None
        return Part(self._call_err_fn, slice(1, 2 + max(self._roles[0] + self._roles[1])), self._wrapper)

    def _call_err_fn(self, *tensors: Tensor) -> tuple[Tensor]:
        variables = [p._like(t) for p, t in zip(self.prototypes, tensors)]
        optim_vars, aux_vars = [tuple([variables[slot] for slot in role]) for role in self._roles]
        with no_lie_group_check(silent=True):
            return (self.template._innermost()._call(optim_vars, aux_vars),)

    def _stand_in(self, tensors: Sequence[Tensor], delta: Tensor | None) -> CostFunction:
        variables = [p._like(t) for p, t in zip(self.prototypes, tensors)]
        if delta is not None:
            steps = delta.split(self.dofs, dim=1) if len(self.dofs) > 1 else (delta,)
            for variable, move, step in zip(variables, self.moves, steps):
                variable.tensor = move(variable, step)
        return rebuild(self.template, {id(p): v for p, v in zip(self.prototypes, variables)})

    def _stated(self, cost: CostFunction) -> tuple[Tensor, Tensor]:
        """The cost's own weighted Jacobian, (n, m, dof), and error."""
        jacobians, error = cost._innermost().weighted_jacobians_error()
        cost._check_error(error)
        expected = [(error.shape[1], self.dofs[slot]) for slot in self.arguments]
        if [tuple(J.shape[1:]) for J in jacobians] != expected:
            raise ValueError(
                f"jacobians() of cost {cost._name!r} must give shapes {[('batch', *s) for s in expected]}, "
                f"but gave {[tuple(J.shape) for J in jacobians]}."
            )
        blocks: list[Any] = [None] * len(self.dofs)
        for slot, J in zip(self.arguments, jacobians):
            blocks[slot] = J if blocks[slot] is None else blocks[slot] + J
        slope = torch.cat([J.expand(len(error), -1, -1) for J in blocks], dim=2)
        return self._real(slope), self._real(error)

    def _real(self, rows: Tensor) -> Tensor:
        """An error or Jacobian with `dim` real rows."""
        if rows.shape[1] != self.dim:
            return in_parts(rows)
        if rows.is_complex():
            raise ComplexError(self)
        return rows

    def _stated_terms(self, order: int, delta: Tensor, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The terms of a cost that gives its own Jacobian.

        The error is rebuilt to have that Jacobian as its derivative: by Euler's rule to first order, and by the
        trapezoidal rule to second.
        """
        origin = delta.detach() if order == 1 else None
        cost = self._stand_in(tensors, origin)
        slope, start = self._stated(cost)
        if order == 2:
            slope = (slope + self._stated(self._stand_in(tensors, delta))[0]) / 2
        error = (start + (slope * (delta if origin is None else delta - origin)[:, None]).sum(2)).to(delta.dtype)
        scale, squares, reported = cost._robustify(error)
        if type(cost._innermost()).weighted_error is not CostFunction.weighted_error:
            # A class that weights itself may, like a robust cost, linearise another error than it reports.
            _, value, reported = cost._robustify(self._real(cost._innermost().weighted_error()))
            squares = value + (squares - cost._robustify(start)[1])
        return error, scale, squares, reported

    def __call__(self, order: int, delta: Tensor, *tensors: Tensor, part: Callable[..., Any] | None = None) -> Terms:
        with no_lie_group_check(silent=True):
            if order and self.states_jacobians:
                error, scale, squares, reported = self._stated_terms(order, delta, tensors)
            else:
                cost = self._stand_in(tensors, delta if order else None)
                if self._wrapper is not None:
                    vars(cost._innermost())["_err_fn"] = functools.partial(_through, part or self._call_err_fn)
                error = self._real(cost._innermost().weighted_error()).to(delta.dtype)
                scale, squares, reported = cost._robustify(error)
        if self.relation is not None and self.template.weight._is_information:  # However small, a row would bind.
            weight: Any = self._stand_in(tensors, None).weight
            rows = weight._vanished_rows()  # A complex entry has two.
            error = torch.where(rows.repeat_interleave(self.dim // rows.shape[1], 1), 0, error)
        if self.relation == "<=":  # An infinite limit always holds, as a negative constant does.
            error = torch.where(error == -torch.inf, -1.0, error)
        if self.relation is not None:  # Its term of the Lagrangian. The last input is the multipliers.
            return Terms(error, scale, (tensors[-1] * error).sum(1), reported)
        return Terms(error, scale, 0.5 * squares.sum(1), reported)

    def weightless(self, operands: Operands) -> Tensor | None:
        """bool (B or 1, count or 1): the instances whose weight is zero, which are left out. None if none is known."""
        weight = self.template.weight
        if not self.weight_slots:
            return None
        # A built-in weight is zero only where the whole of one of its variables is, first entry included.
        if is_builtin(type(weight)) and all(_starts_nonzero(operands.tensors[i]) for i in self.weight_slots):
            return None
        chosen = operands._replace(
            tensors=tuple(operands.tensors[i].detach() for i in self.weight_slots),
            indices=tuple(operands.indices[i] for i in self.weight_slots),
        )
        values = chosen.gathered()
        shape = (max(v.shape[0] for v in values), max(v.shape[1] for v in values))
        flat = [v.expand(*shape, *v.shape[2:]).flatten(0, 1) for v in values]
        new = {id(self.prototypes[i]): self.prototypes[i]._like(v) for i, v in zip(self.weight_slots, flat)}
        try:
            zero = rebuild(weight, new).is_zero()
        except NotImplementedError:
            return None
        if not isinstance(zero, Tensor) or zero.numel() != math.prod(shape):
            return None
        zero = zero.reshape(shape)
        learned = torch.is_grad_enabled() and any(operands.tensors[i].requires_grad for i in self.weight_slots)
        if weight._is_information and learned and zero.any():
            # Zero information has a gradient, so it is left out only where its cost's inputs are missing.
            missing = tuple(~x.reshape(*x.shape[:2], -1).isfinite().all(2) for x in operands.tensors)
            zero = zero & functools.reduce(torch.logical_or, operands._replace(tensors=missing).gathered())
        return zero


def _starts_nonzero(operand: Tensor) -> bool:
    """Whether no value in a (batch, n, ...) operand has zero as its first entry."""
    entries = operand.as_strided(operand.shape[:2], operand.stride()[:2])
    return int(entries.count_nonzero()) == entries.numel()


def _through(part: Callable[..., Any], optim_vars: Sequence[Variable], aux_vars: Sequence[Variable]) -> Tensor:
    """An `err_fn` that calls `part` on the tensors of its distinct variables, which are the first slots."""
    return part(*[v.tensor for v in dict.fromkeys([*optim_vars, *aux_vars])])[0]


class Retraction:
    """The functions of a manifold that the engine needs, on tensors."""

    def __init__(self, element: Manifold) -> None:
        self.prototype: Any = prototype(element)
        self.dof, self.flat, self.translation = element.dof(), is_flat(element), translation_entries(element)

    def __call__(self, order: int, delta: Tensor, value: Tensor, step: Tensor) -> Terms:
        with no_lie_group_check(silent=True):
            moved = self.prototype._like(value).retract(step + delta if order else step).tensor
        flat = moved.reshape(len(moved), -1)
        return Terms(flat, flat.new_ones(1, 1), flat[:, 0], flat)

    def local(self, start: Tensor, end: Tensor) -> Tensor:
        return self.prototype._like(start).local(self.prototype._like(end))
