"""Reads keyword options once, at the public edge."""

from __future__ import annotations

import difflib
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from solver._messages import caller

_PARAMETERS = ("abs_err_tolerance", "rel_err_tolerance", "max_iterations")


class Options:
    """Keyword arguments that remember which names were asked for, so that the rest can be reported."""

    def __init__(self, given: Mapping[str, Any], owner: str, otherwise: str = "") -> None:
        self.given, self.owner, self.otherwise = given, owner, otherwise
        self.known: list[str] = []

    def get(self, name: str, default: Any = None) -> Any:
        self.known.append(name)
        value = self.given.get(name)
        return default if value is None else value

    def warn_unknown(self) -> None:
        for name in self.given:
            if name not in self.known:
                nearest = difflib.get_close_matches(name, self.known, n=1)
                hint = f"; the nearest option is {nearest[0]!r}" if nearest else self.otherwise
                if name in _PARAMETERS:
                    hint = "; give it to the optimizer's constructor, or to set_params"
                warnings.warn(f"{self.owner} has no option {name!r}, and ignores it{hint}.", stacklevel=caller())


def number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise ValueError(f"{name} must be a number, not {value!r}.") from None


def per_element(name: str, value: Tensor | float, batch: int, like: Tensor) -> Tensor | float:
    """A float as it is, and a tensor as a (B or 1, 1) column of the objective's dtype."""
    if not isinstance(value, Tensor):
        return number(name, value)
    if value.numel() not in (1, batch):
        raise ValueError(
            f"{name} must be one number or one for each of {batch} batch elements, not {tuple(value.shape)}."
        )
    return (value.clone() if value.is_inference() else value).to(like).reshape(-1, 1)
