"""Many variables of one class in one tensor, so that one cost object can stand for many costs."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver.geometry import Manifold, Variable

_NOTHING = torch.empty(0)


class Array(Variable):
    """N variables of class `kind`, held in a tensor of shape (B, N, *storage).

    `array[indices]` selects K of them, in any order and with repeats. A cost that is given arrays or selections of K
    stands for K costs, and a plain variable or a single element among its arguments is shared by all K:

        poses = th.Array(th.SE3, tensor, name="poses")
        edges = th.Between(poses[i], poses[j], th.Array(th.SE3, measured), weight)

    `kind` is `Variable` for plain data. For a manifold with attributes of its own, pass an instance.
    """

    def __init__(self, kind: type[Variable] | Variable, tensor: Tensor, name: str | None = None) -> None:
        cls = kind if isinstance(kind, type) else type(kind)
        if not issubclass(cls, Variable) or issubclass(cls, Array):
            raise ValueError(f"An Array's first argument is its elements' class, such as th.SE3, not {cls.__name__}.")
        super().__init__(tensor, name)
        if not isinstance(tensor, Tensor) or tensor.ndim < 2 or tensor.shape[1] == 0:
            found = f"shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(f"Array {self.name!r} needs a tensor of shape (batch, N, ...) with N > 0, not {found}.")
        try:
            cls._check_storage(tensor[:, 0])
        except ValueError as error:
            raise ValueError(
                f"Array {self.name!r} of shape {tuple(tensor.shape)} is read as (batch, N, *storage); for a single "
                f"batch element, pass tensor[None]. {error}"
            ) from None
        self._prototype = cls._wrap(_NOTHING, self.name) if isinstance(kind, type) else kind._like(_NOTHING)
        if isinstance(self._prototype, Manifold):
            flat = tensor.flatten(0, 1)
            checked = self._prototype._on_manifold(flat, self.name, strict=False)
            if checked is not flat:
                self.tensor = checked.reshape(tensor.shape)

    @property
    def kind(self) -> type[Variable]:
        """The class of the elements."""
        return type(self._prototype)

    def dof(self) -> int:
        """The dimension of one element's tangent space."""
        element = specimen(self)
        if not isinstance(element, Manifold):
            raise ValueError(f"Array {self.name!r} holds plain data; to optimise it, make it an Array of th.Vector.")
        return element.dof()

    def flatten(self) -> Any:
        """The elements as one variable of their class, whose batch is B·N."""
        return self._prototype._like(self.tensor.flatten(0, 1), self.name)

    def __len__(self) -> int:
        return self.tensor.shape[1]

    def __getitem__(self, index: Any) -> Selection:  # type: ignore[override]
        """The elements chosen by an integer, slice, boolean mask or sequence of indices."""
        return Selection(self, self._positions(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        """Writes (B or 1, K, *storage) values to the chosen elements; for an integer, (B or 1, *storage)."""
        rows = self._positions(index)
        super().__setitem__((slice(None), int(rows[0]) if isinstance(index, int) else torch.from_numpy(rows)), value)

    def _positions(self, index: Any) -> np.ndarray:
        size = len(self)
        if isinstance(index, slice):
            rows = np.arange(size)[index]
        else:
            rows = np.atleast_1d(index.cpu().numpy() if isinstance(index, Tensor) else index)
            if rows.dtype == bool and rows.shape == (size,):
                rows = np.flatnonzero(rows)
        if isinstance(index, tuple) or rows.ndim != 1 or rows.dtype.kind not in "iu" or not rows.size:
            raise IndexError(
                f"Array {self.name!r} is indexed by an integer, a slice, a mask or a flat sequence of integers that "
                "chooses at least one element. For its values, index its .tensor."
            )
        if (outside := rows[(rows < -size) | (rows >= size)]).size:
            raise IndexError(f"Index {outside[0]} is out of range for array {self.name!r} of {size} elements.")
        return rows.astype(np.int64) % size


class Selection(Array):
    """Some of an array's elements. It holds no values of its own."""

    def __init__(self, array: Array, rows: np.ndarray) -> None:
        self.array, self.rows = array, rows

    @property
    def tensor(self) -> Tensor:
        return self.array.tensor[:, torch.from_numpy(self.rows)]

    @tensor.setter
    def tensor(self, value: Tensor) -> None:
        raise ValueError(f"A selection of array {self.name!r} holds no values; assign array[indices] = values.")

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.array.name

    @property
    def _prototype(self) -> Variable:  # type: ignore[override]
        return self.array._prototype

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Selection:  # type: ignore[override]
        return Selection(self.array, self.rows[self._positions(index)])

    def to(self, *args: Any, **kwargs: Any) -> None:
        self.array.to(*args, **kwargs)

    def copy(self, new_name: str | None = None) -> Selection:
        return Selection(self.array.copy(new_name), self.rows)

    def detach(self) -> Selection:
        return Selection(self.array.detach(), self.rows)

    def __copy__(self) -> Selection:
        return Selection(self.array, self.rows)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Selection:
        return Selection(self.array.__deepcopy__(memo), self.rows)

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self.array, self.rows)


def owner(variable: Variable) -> Variable:
    """The variable that holds the values."""
    return variable.array if type(variable) is Selection else variable


def prototype(variable: Variable) -> Variable:
    """A variable without a value, of the class and attributes that one cost sees."""
    return (
        variable._prototype._like(_NOTHING, variable.name) if isinstance(variable, Array) else variable._like(_NOTHING)
    )


def specimen(variable: Variable) -> Any:
    """The variable as one cost sees it: itself, or an element of an array. For checking classes and shapes."""
    if not isinstance(variable, Array):
        return variable
    return variable._prototype._like(owner(variable).tensor[:, 0], variable.name)


def length(variable: Variable) -> int:
    return len(variable) if isinstance(variable, Array) else 1
