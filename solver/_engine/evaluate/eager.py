"""A residual function run by torch: the reference for residual programs, and the fallback from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from solver import _torch
from solver._program import LostDerivatives

from ..context import SafeCaptures, deferring_hooks, saving_copies
from ..plan import COST, ERROR, SCALE, Operands, ResidualFunction, with_derivative_of
from .batch import coupling
from .derivatives import couples_rows, generic, jacobian
from .differences import central_differences, step_scale
from .mapping import Mapping, by_cost, by_instance
from .second_derivatives import Graph
from .singular import Watch, ZeroTimesInfinity

_AT_ONCE = 1 << 19  # How many entries of a Jacobian are computed in one part on the CPU.
_NEARBY = 1e-4  # A relative move that float32 resolves, and that seldom crosses two kinks.


def as_leaves(operands: Operands, count: int | None = None) -> Operands:
    """The operands as leaves of a new graph. The first `count`, or all, need a gradient if they can have one."""
    tensors = [x.detach() for x in operands.tensors]
    for x in tensors[:count]:
        x.requires_grad_(x.is_floating_point() or x.is_complex())
    return operands._replace(tensors=tuple(tensors))


def _symmetric(squares: Tensor) -> Tensor:
    return (squares + squares.mT) / 2


@dataclass(frozen=True)
class EagerKernel:
    function: ResidualFunction
    mapping: Mapping
    reason: str
    captured: tuple[Tensor, ...] = ()
    inference: bool = False  # The function may capture tensors that were made in inference mode.
    pushes: bool = True  # Autograd can differentiate the backward pass in its cotangent, and so push forward.
    twice: bool = True  # It can do so in the inputs too; otherwise differences stand in for that.
    overwrites: bool = False  # The function writes to a tensor that its backward pass needs.
    opaque: bool = False  # The function's own Jacobians may be computed outside torch.
    random: bool = False  # The function draws random numbers.
    may_couple: bool = False  # Its structure does not show that the batch elements are independent.
    expands: bool = False  # The function needs its shared inputs expanded to the whole batch.
    numeric_inputs: tuple[int, ...] = ()  # Inputs that autograd cannot follow, differentiated by central differences.
    rows: Tensor | None = None  # As `Problem.only` gives them, for the tensors that the function captures.

    def terms(self, order: int, delta: Tensor, operands: Operands) -> list[Tensor]:
        def captured() -> AbstractContextManager[object]:
            rows = self.rows if self.mapping is by_cost else None
            return SafeCaptures(rows) if self.inference or rows is not None else nullcontext()

        def mapped(mode: AbstractContextManager[object]) -> list[Tensor]:
            def function(*inputs: Tensor) -> tuple[Tensor, ...]:
                with mode, captured():
                    return self.function.terms(order, *inputs)

            with saving_copies() if self.overwrites else nullcontext():
                return self.mapping(function, inputs, operands.batch, operands.count)

        inputs = [delta, *operands.gathered()]
        if self.expands:
            inputs = [x.expand(operands.batch, *x.shape[1:]) for x in inputs]
        # The built-in functions avoid their own singular points.
        if self.function.pure or not torch.is_grad_enabled() or not _torch.CAN_UNWRAP:
            return mapped(nullcontext())
        terms = mapped(watch := Watch())
        return mapped(ZeroTimesInfinity()) if watch.met_singularity() else terms

    @deferring_hooks
    def value(self, term: int, operands: Operands) -> Tensor:
        def compute(operands: Operands) -> Tensor:
            return self.terms(0, operands.zeros(self.function.dof), operands)[term]

        if not self.numeric_inputs:
            return self._in_parts(lambda o: [compute(o)], operands)[0]
        values = self._with_differences(lambda o: compute(o).reshape(o.batch, o.count, -1), operands)
        return values[:, :, 0] if term == COST else values

    def _derivative(self, term: int, operands: Operands) -> tuple[list[Tensor], Tensor]:
        """The terms, and the Jacobian of the error or, if it is `twice` differentiable, of the cost."""
        shape = (operands.batch, operands.count, -1)
        graph = torch.is_grad_enabled() and (
            any(x.requires_grad for x in operands.tensors) or self.value(term, operands).requires_grad
        )
        with torch.enable_grad():
            delta = operands.zeros(self.function.dof).requires_grad_()
            terms = self.terms(1, delta, operands)
            y, inputs = terms[term].reshape(shape), (*operands.tensors, *self.captured)
            result = jacobian(y, delta, graph=graph and self.twice, by_columns=self.pushes, inputs=inputs)
            if self.may_couple and couples_rows(terms[ERROR], delta):
                self.function.warn(coupling("the residual of one has a derivative in the unknowns of another"))
        if not graph:
            return [y.detach() for y in terms], result
        if not self.twice:
            rough = central_differences(lambda h: self.terms(1, h, operands)[ERROR], self._sizes(operands).clamp(min=1))
            result = with_derivative_of(result, rough)
        return terms, result

    def _forces(self, terms: list[Tensor], operands: Operands) -> Tensor:
        """(batch, count, m): the cost's derivative in the error."""
        if self.function.constrains:
            return operands.gathered()[-1].expand_as(terms[ERROR])
        return terms[SCALE].square() * terms[ERROR]

    def _sizes(self, operands: Operands) -> Tensor:
        """For each coordinate of the tangent: the size of a vector's own entry, and one on a manifold."""
        sizes = operands.zeros(self.function.dof) + 1
        for x, part in zip(operands.gathered(), sizes.split(self.function.dofs, dim=2) if self.function.dofs else ()):
            if x.shape[2:] == part.shape[2:]:
                part.copy_(x.detach().abs())
        return sizes

    def _with_differences(self, compute: Callable[[Operands], Tensor], operands: Operands) -> Tensor:
        """`compute`, whose (batch, count, n) result gets by differences the derivatives that autograd cannot see."""
        result = compute(operands)
        wanted = [i for i in self.numeric_inputs if operands.tensors[i].requires_grad and torch.is_grad_enabled()]
        inputs = operands.gathered() if wanted else []
        for i in wanted:
            x = inputs[i].expand(operands.batch, operands.count, *inputs[i].shape[2:])

            def moved(h: Tensor, i: int = i, x: Tensor = x) -> Tensor:
                tensors = (*inputs[:i], x + h.view(x.shape), *inputs[i + 1 :])
                return compute(operands._replace(tensors=tensors, indices=(None,) * len(tensors)))

            flat = x.reshape(*x.shape[:2], -1)
            with torch.no_grad():
                slopes = central_differences(moved, step_scale(flat))
            result = result + (slopes * (flat - flat.detach())[:, :, None]).sum(3)
        return result

    def _linearize(self, operands: Operands) -> tuple[Tensor, Tensor]:
        terms, matrix = self._derivative(ERROR, operands)
        return terms[SCALE] * terms[ERROR], terms[SCALE][..., None] * matrix

    def _in_parts(self, compute: Callable[[Operands], Sequence[Tensor]], operands: Operands) -> Sequence[Tensor]:
        """`compute`, on a few batch elements at a time, since autograd holds a dozen times the size of a Jacobian."""
        at_once = _AT_ONCE if operands.tensors[0].is_cpu else 64 * _AT_ONCE
        share = max(1, at_once // (operands.count * self.function.dim * self.function.dof))
        if share >= operands.batch or self.mapping is by_cost or torch.is_grad_enabled():
            return compute(operands)
        results: list[Tensor] = []
        for i in range(0, operands.batch, share):
            parts = compute(operands.elements(i, i + share))
            results = results or [operands.zeros(*part.shape[2:]) for part in parts]
            for result, part in zip(results, parts):
                result[i : i + share] = part
        return results

    def sample(self, operands: Operands) -> Operands:
        """Enough of the batch to learn how the function behaves."""
        return operands if self.mapping in (by_cost, by_instance) else operands.elements(0, 2)

    @deferring_hooks
    def linearize(self, operands: Operands) -> tuple[Tensor, ...]:
        if not self.numeric_inputs:
            return tuple(part.contiguous() for part in self._in_parts(self._linearize, operands))
        both = self._with_differences(
            lambda o: torch.cat([part.flatten(2) for part in self._linearize(o)], 2), operands
        )
        dim = self.function.dim
        return both[..., :dim].contiguous(), both[..., dim:].unflatten(2, (dim, -1)).contiguous()

    @deferring_hooks
    def gradient(self, operands: Operands) -> Tensor:
        def compute(operands: Operands) -> Tensor:
            if self.twice:
                return self._derivative(COST, operands)[1][:, :, 0]
            terms, matrix = self._derivative(ERROR, operands)
            return (self._forces(terms, operands)[..., None] * matrix).sum(2)

        return self._with_differences(compute, operands)

    @deferring_hooks
    def hessian(self, operands: Operands) -> Tensor:
        if self.opaque or not self.twice:
            return self._hessian_by_differences(operands, None)
        return self._hessian(COST, operands, operands.zeros(1) + 1)

    @deferring_hooks
    def error_hessian(self, operands: Operands, multipliers: Tensor) -> Tensor:
        if self.opaque or not self.twice:
            return self._hessian_by_differences(operands, multipliers)
        return self._hessian(ERROR, operands, multipliers)

    @torch.enable_grad()
    def _hessian(self, term: int, operands: Operands, multipliers: Tensor) -> Tensor:
        """Of the sum of a term's entries, times the (batch, count, entries) multipliers."""
        delta = operands.zeros(self.function.dof).requires_grad_()
        entries = self.terms(2, delta, operands)[term].reshape(multipliers.shape)
        gradient = jacobian((multipliers * entries).sum(2, True), delta, graph=True, by_columns=False)[:, :, 0]
        return _symmetric(jacobian(gradient, delta, graph=False, by_columns=False))

    @torch.enable_grad()
    def _hessian_by_differences(self, operands: Operands, multipliers: Tensor | None) -> Tensor:
        """Of the errors times the multipliers or, without those, of the cost. Differences give only the errors'
        curvature. In the part that J itself gives, their error would be magnified by J's condition number squared."""
        terms = self.terms(1, delta := operands.zeros(self.function.dof).requires_grad_(), operands)
        forces = self._forces(terms, operands) if multipliers is None else multipliers
        matrix, slopes = (
            jacobian(y, delta, graph=False, by_columns=self.pushes).double() for y in (terms[ERROR], forces)
        )
        held, units = forces.detach(), torch.where((norms := matrix.norm(dim=2)) > 0, norms, 1)

        @torch.enable_grad()
        def gradients(step: Tensor) -> Tensor:
            """Of the errors times the held forces, and of the cost, in like units. The first may change by mere
            round-off, and so could not choose a step."""
            terms = self.terms(1, delta := step.clone().requires_grad_(), operands)
            both = torch.stack([(held * terms[ERROR]).sum(2), terms[COST]], dim=2)
            return (jacobian(both, delta, graph=False, by_columns=False) / units[:, :, None]).flatten(2)

        # A small unknown is resolved no better than the residuals that it shares with large ones (Skeel's bound).
        own, unsigned = self._sizes(operands), matrix.abs()
        shared = (unsigned.mT @ (unsigned @ own.double()[..., None]))[..., 0] / units.square()
        with torch.no_grad():
            curvature = central_differences(gradients, own.clamp(min=1), largest=shared.to(own))
        return _symmetric(matrix.mT @ slopes + units[..., None] * curvature[:, :, : self.function.dof])

    def near(self, operands: Operands, steps: int) -> Graph:
        """Of the error, once the unknowns and the learned data have made so many small steps."""

        def move(x: Tensor) -> Tensor:
            return steps * _NEARBY * generic(x) * x.detach().abs().clamp(min=1)

        delta, unknowns = move(self._sizes(operands)), len(self.function.dofs)
        data = [x + move(x) if x.requires_grad else x for x in operands.tensors[unknowns:]]
        moved = operands._replace(tensors=(*operands.tensors[:unknowns], *data))
        return Graph(self.terms(1, delta.requires_grad_(), moved)[ERROR], delta, (*moved.tensors, *self.captured))

    def disconnected_inputs(self, operands: Operands, count: int | None = None, *, slope: bool = False) -> list[int]:
        """Of the first `count` inputs, or of all, the real ones from which autograd finds no way to the cost or, given
        `slope`, to the Jacobian."""
        with torch.enable_grad():
            operands = as_leaves(self.sample(operands), count)
            inputs = {i: x for i, x in enumerate(operands.tensors) if x.requires_grad and not x.is_complex()}
            y = self._derivative(ERROR, operands)[1] if slope else self.value(COST, operands)
            if not y.requires_grad:
                return list(inputs)
            found = torch.autograd.grad(y.sum(), list(inputs.values()), allow_unused=True, retain_graph=True)
        return [i for i, gradient in zip(inputs, found) if gradient is None]

    def lost_derivative(self, operands: Operands) -> str | None:
        """How the first instance drops a derivative in its unknowns, if it does."""
        operands = operands if self.mapping is by_cost else operands.elements(0, 1)
        inputs = tuple([x[:, None] for x in operands.first_cost()])
        first = Operands(inputs, (None,) * len(inputs), operands.batch, 1)
        delta = first.zeros(self.function.dof).requires_grad_()
        with torch.enable_grad(), LostDerivatives([delta]) as lost:
            replace(self, mapping=by_cost).terms(1, delta, first)
        return lost.fault

    def explain(self) -> str:
        return f"eager, {self.mapping.__doc__}: {self.reason}"
