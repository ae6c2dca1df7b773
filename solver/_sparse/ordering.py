"""Elimination orders of a block graph, given as a symmetric SciPy matrix without a diagonal."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import spilu

from .pattern import Pattern

# Nested dissection wins only on large meshes: with fewer flops than this for each edge, minimum degree is as good.
_DISSECTION_FLOPS_PER_EDGE = 1e5
# A gauge is pinned in the last blocks to be eliminated. Three points are the most that it takes to fix a similarity.
_GAUGE_BLOCKS = 3
# A round of eliminations that removes less than this share of the blocks has met a dense core, which it only fills in.
_LEAST_SHARE = 0.1


def block_graph(pattern: Pattern) -> sp.csr_matrix:
    """Which blocks share a cost. The native analysis builds its own, faster."""
    count = len(pattern.block_sizes)
    graph = sp.csr_matrix((count, count), dtype=bool)
    for group in pattern.groups:
        starts = np.arange(len(group) + 1) * group.shape[1]
        uses = sp.csr_matrix((np.ones(group.size, bool), group.flatten(), starts), (len(group), count))
        graph = graph + uses.T @ uses
    upper = sp.triu(graph, 1)
    return (upper + upper.T).tocsr()


def components(count: int, pairs: np.ndarray) -> np.ndarray:
    """The first vertex of each vertex's connected component.

    By hooking and pointer jumping, since on a small graph SciPy takes longer to check its argument than this takes.
    """
    first = np.arange(count)
    a, b = pairs.T
    while (apart := a != b).any():
        a, b = a[apart], b[apart]
        np.minimum.at(first, np.maximum(a, b), np.minimum(a, b))
        for _ in range(count.bit_length()):
            first = first[first]
        a, b = first[a], first[b]
    return first


def fill_reducing_order(graph: sp.csr_matrix, flops: Callable[[np.ndarray], float] | None = None) -> np.ndarray:
    """The blocks in elimination order. `flops(order)` is the cost of factoring, which lets a second method compete."""
    # Minimum degree is quadratic in the degree of a hub, so hubs are dealt with first. Landmarks go before the
    # cameras that see them, which is the Schur complement, and whatever still touches nearly everything goes last.
    first = landmarks(graph)
    rest = np.flatnonzero(~first)
    if first.any():
        graph = _without(graph, first)
    hubs = _degrees(graph) > max(16, 10 * len(rest) ** 0.5)
    last, rest = rest[hubs], rest[~hubs]
    if len(last):
        graph = graph[~hubs][:, ~hubs]

    def complete(order: np.ndarray) -> np.ndarray:
        return np.concatenate([np.flatnonzero(first), rest[order], last])

    if graph.nnz == 0:
        return complete(np.arange(len(rest)))
    order = complete(_minimum_degree(graph))
    if flops is None or flops(order) < _DISSECTION_FLOPS_PER_EDGE * graph.nnz:
        return order
    other = _nested_dissection(graph)
    return order if other is None else min(order, complete(other), key=flops)


def shallow_order(graph: sp.csr_matrix, order: np.ndarray) -> np.ndarray:
    """An order whose elimination tree is low, at the price of some fill. On a chain it is cyclic reduction.

    Each round eliminates an independent set of blocks of low degree, which makes one level of the tree. Each connected
    component ends with the blocks that it ends with in `order`, so that both orders pin a free gauge alike.
    """
    last = _last_of_components(graph, order, _GAUGE_BLOCKS)
    rest, parts = np.arange(len(order)), []
    while (free := np.flatnonzero(~last[rest])).size:
        degrees = _degrees(graph)[free]
        by_degree = free[np.argsort(degrees, kind="stable")]
        chosen = _independent_set(graph, by_degree[: np.count_nonzero(degrees <= np.median(degrees))])
        if np.count_nonzero(chosen) < _LEAST_SHARE * len(free):
            core = rest[fill_reducing_order(graph)]
            parts.append(core[~last[core]])
            break
        parts.append(rest[chosen])
        graph, rest = _without(graph, chosen), rest[~chosen]
    return np.concatenate([*parts, order[last[order]]])


def _last_of_components(graph: sp.csr_matrix, order: np.ndarray, count: int) -> np.ndarray:
    """Marks the last `count` blocks of each connected component."""
    labels = connected_components(graph, directed=False)[1]
    blocks = order[np.argsort(labels[order], kind="stable")]
    last = np.empty(len(order), bool)
    last[blocks] = labels[blocks] != np.append(labels[blocks], [-1] * count)[count:]
    return last


def _independent_set(graph: sp.csr_matrix, candidates: np.ndarray) -> np.ndarray:
    """Marks each candidate in turn, unless a neighbour has been marked."""
    chosen, barred, starts = np.zeros(graph.shape[0], bool), np.zeros(graph.shape[0], bool), graph.indptr.tolist()
    for block in candidates.tolist():
        if not barred[block]:
            chosen[block] = barred[graph.indices[starts[block] : starts[block + 1]]] = True
    return chosen


def _without(graph: sp.csr_matrix, eliminated: np.ndarray) -> sp.csr_matrix:
    """The graph of the other blocks once these, of which no two are adjacent, have joined their neighbours."""
    graph = graph[~eliminated]
    seen = graph[:, eliminated]
    return graph[:, ~eliminated] + seen @ seen.T


def landmarks(graph: sp.csr_matrix) -> np.ndarray:
    """Marks the blocks whose neighbours all have over twice as many neighbours as they do, if most blocks are such.

    No two of them are adjacent.
    """
    degrees = _degrees(graph)
    marked = degrees == 0
    if graph.nnz:
        linked = ~marked
        least = np.minimum.reduceat(degrees.take(graph.indices), graph.indptr[:-1][linked])
        marked[linked] = least > 2 * degrees[linked]
    return marked if 2 * np.count_nonzero(marked) > len(marked) else np.zeros_like(marked)


def _degrees(graph: sp.csr_matrix) -> np.ndarray:
    return graph.indptr[1:] - graph.indptr[:-1]


def _minimum_degree(graph: sp.csr_matrix) -> np.ndarray:
    """SciPy offers its ordering only with a factorisation, so ask for an incomplete one that drops everything."""
    count = graph.shape[0]
    # Each column gains a dominant diagonal entry at its start. Adding sparse matrices takes as long as the ordering.
    starts = graph.indptr + np.arange(count + 1, dtype=np.int32)
    values, rows = np.ones(starts[-1]), np.empty(starts[-1], np.int32)
    values[starts[:-1]], rows[starts[:-1]] = 1e3 * count, np.arange(count)
    rows[values == 1] = graph.indices
    dominant = sp.csc_matrix((values, rows, starts), graph.shape)
    options = {"SymmetricMode": True, "Equil": False, "RowPerm": "NOROWPERM"}
    factor = spilu(
        dominant,
        drop_tol=0.5,
        fill_factor=1,
        drop_rule="basic",
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        relax=1,
        panel_size=1,
        options=options,
    )
    return np.argsort(factor.perm_c)


def _nested_dissection(graph: sp.csr_matrix) -> np.ndarray | None:
    try:
        import pymetis
    except ImportError:
        return None
    links = sp.triu(graph, 1)
    links = (links + links.T).tocsr()
    return np.asarray(pymetis.nested_dissection(pymetis.CSRAdjacency(links.indptr, links.indices))[0])
