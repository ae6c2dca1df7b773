"""The unknowns of a fit, which are an array, a group, a dict of those, or the weights of a module."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from solver._torch import base_of
from solver.core import Array
from solver.geometry import Manifold, Variable, Vector

from ._arrays import Argument, Converter, Shape, broadcast, ungrouped

_NOTHING = torch.empty(0)


class _Caller(nn.Module):
    """Lets `functional_call` put other weights in a module for the duration of any function."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[..., Any]) -> Any:
        return function(self.module)


class Unknowns:
    """The parts of a start, in order. A part is one Vector, or one variable for each of its group elements."""

    def __init__(self, name: str, start: Any, convert: Converter, batch: Shape | None, batch_ndim: int | None) -> None:
        """The batch is given, or has `batch_ndim` axes, or is the leading axes that all parts share."""
        self.name, self.module = name, start if isinstance(start, nn.Module) else None
        self.named = isinstance(start, (Mapping, nn.Module))
        if self.module is not None:
            start, batch_ndim = {key: x for key, x in start.named_parameters() if x.requires_grad}, 0
        entries = {key: _entry(key, x, convert) for key, x in (start if self.named else {name: start}).items()}
        if not self.named and not entries[name][0].ndim:
            entries[name] = entries[name][0][None], None
        if not entries:
            raise ValueError(f"{name} is empty, or is a module with no weight that requires a gradient.")
        leading = [tuple(x.shape[: -1 if group is None else 1 - group.ndim]) for x, group in entries.values()]
        if batch is None:
            batch = _shared_axes([tuple(x.shape) for x, _ in entries.values()] if batch_ndim else leading)[:batch_ndim]
            if len(batch) < (batch_ndim or 0):
                shapes = {key: tuple(x.shape) for key, (x, _) in entries.items()}
                raise ValueError(f"batch_ndim is {batch_ndim}, but the shapes {shapes} do not share so many axes.")
            leading = [batch] * len(leading)
        self.batch = batch
        self.parts = [
            Argument.cut(key, x.detach(), len(axes), batch, group)
            for (key, (x, group)), axes in zip(entries.items(), leading)
        ]
        for part in self.parts:
            if not part.rows.shape[1]:
                raise ValueError(f"{part.name} has the shape {part.shape} for one problem, and so holds no unknown.")
        self.sizes = [_dof(part) for part in self.parts]

    def tensors(self) -> list[list[Tensor]]:
        """For each part, the starting tensors of its variables."""
        return [
            [p.rows] if p.group is None else list(p.rows.unflatten(1, (-1, *p.group.shape[1:])).unbind(1))
            for p in self.parts
        ]

    def variables(self) -> list[list[Variable]]:
        """For each part, new variables."""
        return [
            [Vector(tensor=x[:1].clone(), name=str(part.name)) for x in tensors]
            if part.group is None
            else [part.group._like(x[:1].clone(), f"{part.name}[{k}]") for k, x in enumerate(tensors)]
            for part, tensors in zip(self.parts, self.tensors())
        ]

    def origin(self) -> Tensor:
        """(B or 1, dof): the start, with zeros for the tangents of groups."""
        parts = [p.rows if p.group is None else p.rows.new_zeros(1, n) for p, n in zip(self.parts, self.sizes)]
        return _side_by_side(parts)

    def values(self, tensors: Sequence[Tensor], batch: Shape = ()) -> Any:
        """What the variables' tensors stand for, in the form of the start. For a module, that is a dict."""
        rest, found = iter(tensors), {}
        for part, size in zip(self.parts, self.sizes):
            own = list(itertools.islice(rest, 1 if part.group is None else size // part.group.dof()))
            rows = own[0] if len(own) == 1 else torch.stack(own, dim=1)
            if part.group is not None and math.prod(batch) > 1 and len(own) > 1:
                found[part.name] = Array(part.group, rows)
            else:
                found[part.name] = part.values(rows, batch)
        return found if self.named else found[self.name]

    def call(self, function: Callable[[Any], Any], tensors: Sequence[Tensor]) -> Any:
        """The function of one problem's unknowns, at the variables' tensors."""
        values = self.values(tensors)
        if self.module is None:
            return function(values)
        # Where a layer is used twice, torch's own tying fails to put its Parameters back.
        caller, fitted = _Caller(self.module), {id(x): values.get(key) for key, x in self.module.named_parameters()}
        weights = {
            key: new
            for prefix, layer in caller.named_modules()
            for key, x in layer.named_parameters(prefix, recurse=False, remove_duplicate=False)
            if (new := fitted[id(x)]) is not None
        }
        return torch.func.functional_call(caller, weights, (function,), tie_weights=False)

    def weight_among(self, tensors: Sequence[Tensor]) -> str | None:
        """The name of a module's fitted weight that one of these tensors is, or views."""
        if self.module is None:
            return None
        read = {id(x) for tensor in tensors for x in (tensor, base_of(tensor))}
        return next((name for name, x in self.module.named_parameters() if x.requires_grad and id(x) in read), None)

    def tangents(self, rows: Tensor, batch: Shape) -> Any:
        """(B, dof) in the form of the start, with a tangent vector in the place of each group element."""
        found = {}
        for part, own in zip(self.parts, rows.split(self.sizes, dim=1)):
            if part.group is not None:
                shape = (*part.shape[: 1 - part.group.ndim], part.group.dof())
                part = part._replace(shape=shape, group=None)
            found[part.name] = part.values(own, batch)
        return found if self.named else found[self.name]

    def flattened(self, tensors: Sequence[Tensor]) -> Tensor:
        """(B, dof): the variables' tensors, with NaN for the tangents of groups."""
        own = [part for part, tensors in zip(self.parts, self.tensors()) for _ in tensors]
        return _side_by_side(
            [x if p.group is None else x.new_full((1, p.group.dof()), torch.nan) for p, x in zip(own, tensors)]
        )

    def coordinate_names(self) -> list[str]:
        labels = [part.name if self.named else "x" for part in self.parts]
        return [f"{label}[{i}]" if n > 1 else str(label) for label, n in zip(labels, self.sizes) for i in range(n)]

    def emptied(self) -> Unknowns:
        """A copy that holds no values."""
        twin = copy.copy(self)
        twin.module, twin.parts = None, [part._replace(rows=_NOTHING) for part in self.parts]
        return twin

    def bounds(self, bounds: Any, convert: Converter) -> tuple[Tensor, Tensor] | None:
        """The lower and upper bounds as (B or 1, dof), or None if there are none."""
        if bounds is None:
            return None
        sides = (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
        if isinstance(sides, Mapping) or not hasattr(sides, "__len__") or len(sides) != 2:
            raise ValueError(
                "bounds is a pair (lower, upper), each a number or one for each parameter, and not a pair for each "
                "parameter. For a list of such pairs, pass tuple(zip(*pairs))."
            )
        lower, upper = (self._bound(side, absent, convert) for side, absent in zip(sides, (-math.inf, math.inf)))
        if not (valid := lower <= upper).all():
            element, column = (~valid).nonzero()[0].tolist()
            low, high = (float(x.detach().expand_as(valid)[element, column]) for x in (lower, upper))
            raise ValueError(
                f"Parameter {column} has the lower bound {low:g} and the upper bound {high:g}. "
                "bounds is (lower, upper), and not a pair for each parameter."
            )
        return None if (lower == -math.inf).all() and (upper == math.inf).all() else (lower, upper)

    def _bound(self, side: Any, absent: float, convert: Converter) -> Tensor:
        names = [part.name for part in self.parts if part.group is None and not part.is_complex]
        if isinstance(side, Mapping) and (others := [key for key in side if key not in names]):
            raise ValueError(f"bounds names {others[0]!r}, but only the real tensors {names} can have bounds.")
        columns = []
        for part, size in zip(self.parts, self.sizes):
            given = side.get(part.name) if isinstance(side, Mapping) else side
            if isinstance(given, (list, tuple)):
                given = [absent if entry is None else entry for entry in given]
            bound = convert.vector("bounds", absent if given is None else given)
            if part.name not in names:
                if (bound != absent).any():
                    raise ValueError(
                        f"{part.name!r} is a variable or is complex, and so can have no bounds; give a real tensor."
                    )
                columns.append(bound.new_full((1, size), absent))
                continue
            shape = (*self.batch, *part.shape)
            if broadcast(bound.shape, shape) != shape:
                raise ValueError(f"A bound of shape {tuple(bound.shape)} does not fit {part.name}, of shape {shape}.")
            axes = max(0, bound.ndim - len(part.shape))
            columns.append(Argument.cut("", bound.expand((*bound.shape[:axes], *part.shape)), axes, self.batch).rows)
        return _side_by_side(columns)


def _entry(name: str, value: Any, convert: Converter) -> tuple[Tensor, Variable | None]:
    if isinstance(value._prototype if isinstance(value, Array) else value, Manifold):
        return ungrouped(value, convert)
    if isinstance(value, (list, tuple)) and any(isinstance(entry, Manifold) for entry in value):
        raise TypeError(f"{name} is a list of groups. Give them as a dict, with a name for each.")
    return convert.vector(name, value), None


def _shared_axes(shapes: Sequence[Shape]) -> Shape:
    return tuple(sizes[0] for sizes in itertools.takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes)))


def _dof(part: Argument) -> int:
    size = part.rows.shape[1]
    return size if part.group is None else size // part.group.shape[1:].numel() * part.group.dof()


def _side_by_side(parts: Sequence[Tensor]) -> Tensor:
    count = max(map(len, parts))
    return parts[0] if len(parts) == 1 else torch.cat([x.expand(count, -1) for x in parts], dim=1)
