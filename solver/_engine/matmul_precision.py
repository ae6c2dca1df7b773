"""Turns TF32 and bfloat16 products off for a while. Their three digits do not suffice for Jacobians."""

from __future__ import annotations

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch


class FullPrecision:
    """A context for one of torch's switches. Those hold for the whole process, so the first thread to enter turns it,
    and the last to leave restores it.

    From version 2.9 on the switch has `parts`, which can also be set one by one. Reading it then raises.
    """

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None], full: Any, parts: list[Any]) -> None:
        self._read, self._write, self._full = read, write, full
        self._parts = [part for part in parts if hasattr(part, "fp32_precision")]
        self._lock, self._entered = threading.Lock(), 0
        self._saved: tuple[Any, list[str]] | None = None

    def __enter__(self) -> None:
        with self._lock:
            self._entered += 1
            if self._saved is None and (setting := self._setting()) != self._full:
                self._saved = setting, [part.fp32_precision for part in self._parts]
                self._write(self._full)
                for part in self._parts:
                    part.fp32_precision = "ieee"

    def __exit__(self, *exception: Any) -> None:
        with self._lock:
            self._entered -= 1
            if self._entered or self._saved is None:
                return
            (setting, of_parts), self._saved = self._saved, None
            if setting is not None:
                self._write(setting)
            for part, precision in zip(self._parts, of_parts):
                if part.fp32_precision != precision:
                    part.fp32_precision = "none"  # It may have been inherited, and should be so again.
                if part.fp32_precision != precision:
                    part.fp32_precision = precision

    def _setting(self) -> Any:
        try:
            return self._read()
        except RuntimeError:
            return None


_backends = torch.backends
PRODUCTS = FullPrecision(
    torch.get_float32_matmul_precision,
    torch.set_float32_matmul_precision,
    "highest",
    [_backends.cuda.matmul, getattr(_backends.mkldnn, "matmul", None)],
)
CONVOLUTIONS = FullPrecision(
    partial(getattr, _backends.cudnn, "allow_tf32"),
    partial(setattr, _backends.cudnn, "allow_tf32"),
    False,
    [getattr(_backends.cudnn, name, None) for name in ("conv", "rnn")],
)
