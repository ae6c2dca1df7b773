"""Every private name of torch that the package uses, looked up once.

Any release of torch may drop one of them. `MISSING` then names it, and nothing may be traced. The names that are
needed without tracing have a substitute, which is slower or more cautious and uses only public torch.
"""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from solver._messages import caller

MISSING: list[str] = []


def _find(path: str, substitute: Any = None) -> Any:
    try:
        return operator.attrgetter(path)(torch)
    except AttributeError:
        MISSING.append(f"torch.{path}")
        return substitute


def _getter(owner: str, name: str, substitute: Any = None) -> Callable[[Any], Any]:
    """Reads an attribute that is private in `owner`, or in objects like it."""
    absent = object()
    return substitute if _find(f"{owner}.{name}", absent) is absent else operator.attrgetter(name)


@functools.cache
def warn_unsupported() -> None:
    warnings.warn(
        f"torch {torch.__version__} lacks {', '.join(MISSING)}, which this version of solver needs to trace residuals, "
        "so they run through torch instead. The results are the same, but many times slower. For the fast path, "
        "upgrade solver or install an earlier torch.",
        RuntimeWarning,
        stacklevel=caller(),
    )


# Needed with or without tracing.


class _Empty(torch.autograd.Function):
    """Its treatment by torch shows the state of autograd. It has no `setup_context`, so torch.func refuses it."""

    @staticmethod
    def forward(ctx: Any, contexts: list[Any]) -> None:
        contexts.append(ctx)


def _refuses_functions() -> bool:
    try:
        _Empty.apply([])
    except RuntimeError:
        return True
    return False


def _keeps_saved_tensors() -> bool:
    contexts: list[Any] = []
    _Empty.apply(contexts)
    contexts[0].maybe_clear_saved_tensors()
    try:
        return contexts[0].saved_tensors == ()
    except RuntimeError:
        return False


def _called_by_checkpoint() -> bool:
    frames = ((frame.f_globals.get("__name__"), frame.f_code.co_name) for frame, _ in traceback.walk_stack(None))
    return any(module == "torch.utils.checkpoint" and name in ("backward", "unpack_hook") for module, name in frames)


def leaf_behind(tensor: Tensor) -> Tensor | None:
    """The leaf that requires a gradient, and of which autograd takes the tensor to be a view."""
    node: Any = tensor.grad_fn
    while node is not None and len(node.next_functions) == 1:
        node = node.next_functions[0][0]
    leaf = getattr(node, "variable", None)
    shared = leaf is not None and leaf.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
    return leaf if shared else None


in_func_transform: Callable[[], bool] = _find("_C._are_functorch_transforms_active", _refuses_functions)
backward_retains_graph: Callable[[], bool] = _find(
    "_C._autograd._get_current_graph_task_keep_graph", _keeps_saved_tensors
)
make_subclass = _find("Tensor._make_subclass", lambda cls, tensor: tensor.as_subclass(cls))
base_of: Callable[[Tensor], Tensor | None] = _getter("Tensor", "_base", leaf_behind)
# Equal for two readings only if the tensor was not written in between.
version_of: Callable[[Tensor], object] = _getter("Tensor", "_version", lambda tensor: object())
# The cotangents of `is_grads_batched`, on which `jacobian(vectorize=True)` rests.
is_batched: Callable[[Tensor], bool] = _find("_C._functorch.is_legacy_batchedtensor", lambda tensor: False)
_graph_task = _find("_C._current_graph_task_id", lambda: 0 if _called_by_checkpoint() else -1)
_dispatch_modes = _find("_C._len_torch_dispatch_stack", lambda: 1)
_function_modes = _find("_C._len_torch_function_stack", lambda: 0)
_pop_function_mode = _find("_C._pop_torch_function_stack")
_dual_level = _getter("autograd.forward_ad", "_current_level", lambda module: 0)


def thread_state() -> tuple[bool, int, int]:
    """The grad mode, and how many dispatch modes and function modes are entered."""
    return torch.is_grad_enabled(), _dispatch_modes(), _function_modes()


def restore_thread_state(grad_enabled: bool, dispatch_modes: int, function_modes: int) -> None:
    """Leaves the modes that were entered since `thread_state`."""
    for _ in range(_dispatch_modes() - dispatch_modes if _push_mode and _pop_mode else 0):
        _push_mode(mode := _pop_mode())
        mode.__exit__(None, None, None)
    for _ in range(_function_modes() - function_modes if _pop_function_mode else 0):
        _pop_function_mode()
    torch.set_grad_enabled(grad_enabled)


def in_backward() -> bool:
    return _graph_task() != -1


def may_be_view(tensor: Tensor) -> bool:
    return base_of is leaf_behind or base_of(tensor) is not None


def may_be_in_dispatch_mode() -> bool:
    return _dispatch_modes() > 0


def may_be_in_forward_mode() -> bool:
    return _dual_level(torch.autograd.forward_ad) >= 0


def compiler_imported() -> bool:
    return "torch._dynamo" in sys.modules


# Needed only for tracing, and None where missing.

no_autocast = _find("_C._DisableAutocast")
no_dispatch_modes = _find("_C._DisableTorchDispatch")  # It acts from its construction, so it cannot be reused.
no_function_modes = _find("_C.DisableTorchFunction")
set_grad_enabled = _find("_C._set_grad_enabled")  # What a function mode sees of `torch.no_grad` and its kin.
is_forward_grad_enabled = _find("_C._is_fwd_grad_enabled")  # False within a custom Function's forward pass.
storage_address = _find("_C._storage_address")
is_func_wrapper = _find("_C._functorch.is_functorch_wrapped_tensor")
unwrap_func = _find("_C._functorch.get_unwrapped")
CAN_UNWRAP = bool(is_func_wrapper and unwrap_func)
OPERATOR_TYPES = (_find("_ops.OperatorBase"), _find("_ops.OpOverloadPacket"))
LIFT = _find("ops.aten.lift_fresh.default")  # How a tensor made by `torch.tensor` or `from_numpy` first shows.
schema_of = _getter("ops.aten.add.Tensor", "_schema")
_TorchDispatchMode = _find("utils._python_dispatch.TorchDispatchMode", object)
_push_mode = _find("utils._python_dispatch._push_mode")
_pop_mode = _find("utils._python_dispatch._pop_mode")


class DispatchMode(_TorchDispatchMode):  # type: ignore[misc, valid-type]
    """A dispatch mode that does not import torch._dynamo, and that several threads can be in at once.

    torch's own modes save and restore process-wide flags, which overlapping threads leave set for ever. Here one
    idle mode, off every stack, keeps those flags raised from the first entry to the last exit.
    """

    supports_higher_order_operators = True
    _lock = threading.Lock()
    _entered = 0
    _idle = _TorchDispatchMode()

    def __init__(self) -> None:
        """The base class only makes room for the flags, which the idle mode keeps."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A function that uses torch.compile or torch.cond would otherwise have the handler compiled too. That only
        # costs time, and torch 2.6 has no way to prevent it, so these names do not count as missing.
        with contextlib.suppress(AttributeError):
            frames: Any = torch._C._dynamo.eval_frame
            never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
            frames.set_code_exec_strategy(cls.__torch_dispatch__.__code__, never)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports torch._dynamo, which takes longer than a solve.

    def __enter__(self) -> Any:
        with DispatchMode._lock:
            if DispatchMode._entered == 0:
                DispatchMode._idle.__enter__()
                _pop_mode()
            DispatchMode._entered += 1
        _push_mode(self)
        return self

    def __exit__(self, *exception: Any) -> None:
        _pop_mode()
        with DispatchMode._lock:
            DispatchMode._entered -= 1
            if DispatchMode._entered == 0:
                _push_mode(DispatchMode._idle)
                DispatchMode._idle.__exit__(None, None, None)


def uses_own_statistics(node: Any) -> bool:
    """Whether it is the autograd node of a layer norm, an instance norm, or a batch norm in training."""
    return "LayerNorm" in (name := type(node).__name__) or (
        "BatchNorm" in name and getattr(node, "_saved_training", True)
    )
