"""The analysis of a pattern, made once and shared by every iteration and batch element."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from .ordering import fill_reducing_order, shallow_order
from .pattern import Pattern
from .per_element import PatternPerElement

try:
    from . import _native
except ImportError:
    BUILT = False
else:
    BUILT = True

SMALL = 48  # Up to this many unknowns, no ordering saves the time that it takes to find.
_FLOPS_OF_ORDERING = 2e6  # A few factorisations of this many take as long as ordering a small graph.


@dataclass(frozen=True)
class Ordering:
    """The native structure's (fused) blocks in elimination order, and what one batch element's factor then costs."""

    blocks: np.ndarray
    nonzeros: float
    flops: float


def structure(pattern: Pattern) -> _native.Structure:
    return pattern.cached("structure", lambda: _native.Structure(pattern.block_sizes, pattern.groups))


def ordering(pattern: Pattern, parallel: bool = False) -> Ordering:
    """Takes little memory even when the factor would not fit.

    A `parallel` device spends its time on the tree's levels as well as on flops. It gets a shallower order where that
    divides the tree's height by more than it multiplies the flops.
    """
    if isinstance(pattern, PatternPerElement):
        whole = ordering(pattern.union, parallel)
        return Ordering(whole.blocks, whole.nonzeros / pattern.batch, whole.flops / pattern.batch)

    def make() -> Ordering:
        graph = _graph(pattern)
        count = len(graph.starts) - 1
        order = np.arange(count)
        if pattern.size > SMALL and len(graph.neighbours) < count * (count - 1):
            links = sp.csr_matrix(
                (np.ones(len(graph.neighbours), bool), graph.neighbours, graph.starts), (count, count)
            )
            if parallel:
                order = ordering(pattern).blocks
                order = min(order, shallow_order(links, order), key=lambda o: graph.fill(o)[1] * graph.critical_path(o))
            else:
                order = fill_reducing_order(links, lambda order: graph.fill(order)[1])
        return Ordering(order, *graph.fill(order))

    return pattern.cached(("ordering", parallel), make)


def analyse(pattern: Pattern, parallel: bool = False) -> _native.Symbolic:
    """Supernodes, their updates and their assembly, as flat integer arrays: see docs/internals/cholesky.md."""
    return pattern.cached(
        ("symbolic", parallel),
        lambda: _native.Symbolic(structure(pattern), _graph(pattern), ordering(pattern, parallel).blocks),
    )


def keep_order_if_cheap(pattern: Pattern) -> None:
    """For a pattern that is factored only a few times: its blocks' own order serves, unless finding another pays."""
    if BUILT:
        graph = _graph(pattern)
        order = np.arange(len(graph.starts) - 1)
        own = Ordering(order, *graph.fill(order))
        if own.flops <= _FLOPS_OF_ORDERING:
            pattern.cached(("ordering", False), lambda: own)


class AnyPattern(Pattern):
    """The pattern of a step that is being recorded. Its sizes are `Size`s, and its kernels will serve the analysis that
    the recording is bound to."""

    def __init__(self, size: int, counts: Sequence[int], like: Pattern, of_cholesky: int, of_qr: int) -> None:
        self.size, self.counts, self.widths, self.is_relative = size, tuple(counts), like.widths, like.is_relative
        self.cholesky, self.qr = _native.RecordedCholesky(), _native.RecordedQr()
        self.cholesky.storage, self.qr.storage = of_cholesky, of_qr


def qr(pattern: Pattern) -> _native.Qr:
    return pattern.cached("qr", lambda: _native.Qr(structure(pattern)))


def _graph(pattern: Pattern) -> _native.Graph:
    return pattern.cached("graph", lambda: _native.Graph(structure(pattern)))
