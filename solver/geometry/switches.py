"""Contexts that turn the on-manifold check, and the tangent updates of `LieGroupTensor`, on and off for one thread."""

import threading
from typing import Any

from solver._torch import in_func_transform


class _State(threading.local):
    """One thread's settings."""

    # (enabled, silent, silence_internal_warnings)
    check = (True, False, False)
    tangent = False


_state = _State()


def _may_read_values() -> bool:
    """False while residuals are traced or mapped, where reading a tensor into Python would fail or freeze it."""
    return _state.check[0] and not in_func_transform()


class _Switch:
    """Holds one field of the state at a value within a `with` block."""

    def __init__(self, field: str, value: Any) -> None:
        self._field, self._value = field, value
        self._previous: list[Any] = []

    def __enter__(self) -> None:
        self._previous.append(getattr(_state, self._field))
        setattr(_state, self._field, self._value)

    def __exit__(self, *exception: object) -> None:
        setattr(_state, self._field, self._previous.pop())


class _Setter:
    """Sets one field of the state at once, like `torch.set_grad_enabled`. A `with` block restores it at its end."""

    def __init__(self, field: str, value: Any) -> None:
        self._field, self._previous = field, getattr(_state, field)
        setattr(_state, field, value)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        setattr(_state, self._field, self._previous)


class no_lie_group_check(_Switch):
    """Within this context constructors do not check that a tensor is on the manifold, and read no values.

    Each skipped check gives a `RuntimeWarning` unless `silent` is true.
    """

    def __init__(self, silent: bool = False, silence_internal_warnings: bool = False) -> None:
        super().__init__("check", (False, silent, silence_internal_warnings))


class enable_lie_group_check(_Switch):
    """Within this context constructors check their tensor. `silence_internal_warnings` normalises without a warning."""

    def __init__(self, silent: bool = False, silence_internal_warnings: bool = False) -> None:
        super().__init__("check", (True, silent, silence_internal_warnings))


class set_lie_group_check_enabled(_Setter):
    """`enable_lie_group_check` or `no_lie_group_check`, by `mode`. Works as a context or as a plain call."""

    def __init__(self, mode: bool, silent: bool = False, silence_internal_warnings: bool = False) -> None:
        super().__init__("check", (bool(mode), silent, silence_internal_warnings))


class enable_lie_tangent(_Switch):
    """Within this context, adding in place to a `LieGroupTensor` moves it along its manifold."""

    def __init__(self) -> None:
        super().__init__("tangent", True)


class no_lie_tangent(_Switch):
    """Within this context, a `LieGroupTensor` is updated like any tensor."""

    def __init__(self) -> None:
        super().__init__("tangent", False)


class set_lie_tangent_enabled(_Setter):
    """`enable_lie_tangent` or `no_lie_tangent`, by `mode`. Works as a context or as a plain call."""

    def __init__(self, mode: bool) -> None:
        super().__init__("tangent", bool(mode))
