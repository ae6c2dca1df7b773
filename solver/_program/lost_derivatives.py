"""Finds a torch call that drops its operands' derivatives in silence, as `torch.special.bessel_j0` does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from solver._program.captures import graph_nodes, tensors_in
from solver._program.indexing import name_of_call
from solver._program.tape import reads_only_shape
from solver._torch import in_func_transform

_MEANT = ("detach", "__get__")  # The second reads an attribute, such as `.data`.
_NO_DERIVATIVE = (
    "passes an unknown through {!r}, for which torch gives no derivative. Write that step in other operations or as a "
    "torch.autograd.Function, or detach() its argument if that is meant"
)
_NO_GRAPH = "calls torch.autograd.grad without create_graph=True, so that the result has no derivative. Add that"


def _differentiated(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The operands on whose values a call's result depends."""
    if name in _MEANT or kwargs.get("create_graph"):  # The gradient of a linear function is rightly a constant.
        return []
    if name == "to" or name.endswith("_as"):
        return tensors_in(args[:1])
    return tensors_in(args[1:] if reads_only_shape(name) or name == "new" else (*args, *kwargs.values()))


class LostDerivatives(TorchFunctionMode):
    """Notes the first call whose floating result has no graph, though an operand is computed from the `unknowns`.

    Those are leaves. Data may pass through any call, since the solve needs no derivative in it.
    """

    def __init__(self, unknowns: Sequence[Tensor]) -> None:
        super().__init__()
        self.fault: str | None = None  # What follows the function's name in a message.
        self._unknowns = set(map(id, unknowns))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        # The results of torch.func's transforms do not show their graphs.
        hidden = torch.compiler.is_dynamo_compiling() or in_func_transform()
        if self.fault is None and torch.is_grad_enabled() and not hidden:
            made = [x for x in tensors_in((result,)) if x.is_floating_point() or x.is_complex()]
            if made and not any(x.requires_grad for x in made):
                name = name_of_call(func)
                nodes = graph_nodes(x.grad_fn for x in _differentiated(name, args, kwargs or {}))
                if any(id(getattr(node, "variable", None)) in self._unknowns for node in nodes):
                    self.fault = _NO_GRAPH if func is torch.autograd.grad else _NO_DERIVATIVE.format(name)
        return result
