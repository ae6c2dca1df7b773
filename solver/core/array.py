"""Many variables of one class in one tensor, so that one cost object can stand for many costs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from solver.geometry import Manifold, Variable
from solver.geometry.variable import batch_axis_hint

from .index import ABSENT, Index

Choice = slice | np.ndarray | Index
_NOTHING = torch.empty(0)


class Array(Variable):
    """N variables of class `kind`, held in a tensor of shape (B, N, *storage).

    `array[indices]` selects K of them, in any order and with repeats. A cost that is given arrays or selections of K
    stands for K costs, and a plain variable or a single element among its arguments is shared by all K:

        poses = th.Array(th.SE3, tensor, name="poses")
        edges = th.Between(poses[i], poses[j], th.Array(th.SE3, measured), weight)

    N may change from call to call, and a slice or a negative index then follows it. With a `th.Index`, the choice is
    itself an input. `kind` is `Variable` for plain data. For a manifold with attributes of its own, pass an instance.
    """

    def __init__(self, kind: type[Variable] | Variable, tensor: Tensor, name: str | None = None) -> None:
        cls = kind if isinstance(kind, type) else type(kind)
        if not issubclass(cls, Variable) or issubclass(cls, Array):
            raise ValueError(f"An Array's first argument is its elements' class, such as th.SE3, not {cls.__name__}.")
        super().__init__(tensor, name)
        if not isinstance(tensor, Tensor) or tensor.ndim < 2:
            found = f"shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(f"Array {self.name!r} needs a tensor of shape (batch, N, ...), not {found}.")
        try:
            cls._check_storage(_first(tensor))
        except ValueError as error:
            raise ValueError(
                f"Array {self.name!r} of shape {tuple(tensor.shape)} is read as (batch, N, *storage); for a single "
                f"batch element, pass tensor[None]. {error}"
            ) from None
        self._prototype = cls._wrap(_NOTHING, self.name) if isinstance(kind, type) else kind._like(_NOTHING)
        if isinstance(self._prototype, Manifold) and tensor.numel():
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

    def __bool__(self) -> bool:
        """True like any variable, even when it is empty."""
        return True

    def update(self, data: Tensor | Variable, batch_ignore_mask: Tensor | None = None) -> None:
        """As for any variable, except that N may change too."""
        new = data.tensor if isinstance(data, Variable) else data
        alike = isinstance(new, Tensor) and new.ndim == self.ndim and new.shape[2:] == self.shape[2:]
        if alike and new.dtype == self.dtype and batch_ignore_mask is None:
            self.tensor = new
        elif isinstance(new, Tensor) and not alike:
            expected = ", ".join(map(str, ("B", "N", *self.shape[2:])))
            raise ValueError(
                f"Array {self.name!r} holds a tensor of shape ({expected}), and cannot be updated with shape "
                f"{tuple(new.shape)}.{batch_axis_hint(new, self.tensor)}"
            )
        else:
            super().update(data, batch_ignore_mask)

    def __getitem__(self, index: Any) -> Selection:  # type: ignore[override]
        """The elements chosen by an integer, slice, boolean mask, sequence of indices or `th.Index`."""
        return Selection(self, self._choice(index))

    def __setitem__(self, index: Any, value: Any) -> None:
        """Writes (B or 1, K, *storage) values to the chosen elements; for an integer, (B or 1, *storage)."""
        rows = _positions(self._choice(index), self.name, len(self))
        if rows.ndim != 1:
            raise IndexError(f"Index {index.name!r} differs between batch elements; write to {self.name!r}.tensor.")
        single = not isinstance(index, (slice, Index)) and np.ndim(index) == 0
        super().__setitem__((slice(None), int(rows[0]) if single else torch.from_numpy(rows)), value)

    def _choice(self, index: Any) -> Choice:
        if isinstance(index, (slice, Index)):
            return index
        rows = np.array(index.cpu().numpy() if isinstance(index, Tensor) else index, ndmin=1)
        if isinstance(index, tuple) or rows.ndim != 1 or (rows.dtype.kind not in "iub" and rows.size):
            raise IndexError(
                f"Array {self.name!r} is indexed by an integer, a slice, a mask, a flat sequence of integers or a "
                "th.Index. For its values, index its .tensor."
            )
        _positions(rows, self.name, len(self))
        return rows


def _first(tensor: Tensor) -> Tensor:
    """Each batch element's first entry in an array's tensor, or zeros if there is none."""
    return tensor[:, 0] if tensor.shape[1] else tensor.new_zeros(len(tensor), *tensor.shape[2:])


def _positions(choice: Choice, array: str, size: int) -> np.ndarray:
    if isinstance(choice, Index):
        return choice._rows_in(array, size)
    if isinstance(choice, slice):
        return np.arange(*choice.indices(size))
    if choice.dtype == bool:
        if len(choice) != size:
            raise IndexError(f"A mask of {len(choice)} entries does not fit array {array!r} of {size} elements.")
        return np.flatnonzero(choice)
    if (outside := choice[(choice < -size) | (choice >= size)]).size:
        raise IndexError(f"Index {outside[0]} is out of range for array {array!r} of {size} elements.")
    return choice.astype(np.int64) % max(size, 1)


class Selection(Array):
    """Some of an array's elements, by one choice after another. It holds no values of its own."""

    def __init__(self, array: Array, *choices: Choice) -> None:
        self.array, self.choices = array, choices

    @property
    def index(self) -> Index | None:
        return self.choices[0] if isinstance(self.choices[0], Index) else None

    @property
    def rows(self) -> np.ndarray:
        """The positions in the array as it is now: (K,), or (B, K) with -1 for what is absent."""
        return self._narrowed(_positions(self.choices[0], self.name, len(self.array)))

    def _narrowed(self, rows: np.ndarray) -> np.ndarray:
        for choice in self.choices[1:]:
            rows = rows[..., _positions(choice, self.name, rows.shape[-1])]
        return rows

    def _key(self) -> Hashable:
        """Equal for selections of one array that always choose the same."""
        return tuple(
            (c.dtype.str, c.tobytes()) if isinstance(c, np.ndarray) else repr(c) if isinstance(c, slice) else (c.name,)
            for c in self.choices
        )

    def _over(self, array: Array, index: Callable[[Index], Index]) -> Selection:
        """The same selection of a copy of the array, by this copy of its `Index`."""
        return Selection(array, *[index(c) if isinstance(c, Index) else c for c in self.choices])

    @property
    def tensor(self) -> Tensor:
        values, rows = self.array.tensor, torch.from_numpy(self.rows)
        return values[:, rows] if rows.ndim == 1 else values[torch.arange(len(values), device="cpu")[:, None], rows]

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
        if self.index is None:
            return len(self.rows)
        return len(self._narrowed(np.arange(self.index.shape[-1])))

    def __getitem__(self, index: Any) -> Selection:  # type: ignore[override]
        if isinstance(index, Index):
            raise IndexError(f"Index {index.name!r} counts in the whole of array {self.name!r}, not in a selection.")
        return Selection(self.array, *self.choices, self._choice(index))

    def to(self, *args: Any, **kwargs: Any) -> None:
        self.array.to(*args, **kwargs)

    def copy(self, new_name: str | None = None) -> Selection:
        return self._over(self.array.copy(new_name), Index.copy)

    def detach(self) -> Selection:
        return self._over(self.array.detach(), Index.detach)

    def __copy__(self) -> Selection:
        return Selection(self.array, *self.choices)

    def __deepcopy__(self, memo: dict[Any, Any]) -> Selection:
        return self._over(self.array.__deepcopy__(memo), lambda index: index.__deepcopy__(memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self.array, *self.choices)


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
    return variable._prototype._like(_first(owner(variable).tensor), variable.name)


def indices_of(variables: Iterable[Variable]) -> list[Index]:
    """The distinct indices by which these select."""
    return list({v.index: None for v in variables if type(v) is Selection and v.index is not None})


def present(variables: Iterable[Variable]) -> Tensor:
    """bool (B or 1, K or 1): the costs over these variables that are not absent."""
    found = np.ones((1, 1), bool)
    for variable in variables:
        if type(variable) is Selection:
            found = found & (variable.rows != ABSENT)
    return torch.from_numpy(found)


def length(variable: Variable) -> int:
    return len(variable) if isinstance(variable, Array) else 1


def elements_of(variable: Variable) -> Sequence[int]:
    """The positions in its owner that a variable stands for."""
    return variable.rows.ravel().tolist() if isinstance(variable, Selection) else range(length(variable))
