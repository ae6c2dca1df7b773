"""Sparse Cholesky with pinning, in NumPy, for the matrices at which a library's factorisation gives up."""

import numpy as np
import scipy.sparse as sp


def pinned_factor(system: sp.csc_matrix, sizes: np.ndarray, threshold: np.ndarray) -> tuple[sp.csc_matrix, np.ndarray]:
    """L, with the identity's rows and columns at the pinned coordinates, and a mask of those.

    The multifrontal method, on `system` in its given order: one front for each block of `sizes` coordinates.
    """
    block_of = np.repeat(np.arange(len(sizes)), sizes)
    waiting: dict[int, list[tuple[np.ndarray, np.ndarray]]] = {}
    lower, pinned = sp.tril(system, format="csc"), np.zeros(len(threshold), bool)
    values, indices = [], []
    for block, (size, end) in enumerate(zip(sizes, np.cumsum(sizes))):
        begin, children = end - size, waiting.pop(block, [])
        entries = slice(lower.indptr[begin], lower.indptr[end])
        rows = np.unique(np.concatenate([np.arange(begin, end), lower.indices[entries], *(r for r, _ in children)]))
        front = np.zeros((len(rows), len(rows)))  # Only its lower triangle is read.
        columns = np.repeat(np.arange(size), np.diff(lower.indptr[begin : end + 1]))
        front[rows.searchsorted(lower.indices[entries]), columns] = lower.data[entries]
        with np.errstate(all="ignore"):
            for child_rows, update in children:
                places = rows.searchsorted(child_rows)
                front[np.ix_(places, places)] += update
            for j in range(size):
                column = front[j:, j] - front[j:, :j] @ front[j, :j]
                pinned[begin + j] = not column[0] > threshold[begin + j]
                front[j:, j] = 0 if pinned[begin + j] else column / np.sqrt(column[0])
                values.append(front[j:, j].copy())
                indices.append(rows[j:])
            if len(rows) > size:
                below = front[size:, :size]
                update = front[size:, size:] - below @ below.T
                waiting.setdefault(block_of[rows[size]], []).append((rows[size:], update))
    starts = np.cumsum([0, *map(len, indices)])
    factor = sp.csc_matrix((np.concatenate(values), np.concatenate(indices), starts), system.shape)
    factor.data[pinned[factor.indices]] = 0
    factor.data[starts[:-1][pinned]] = 1
    return factor, pinned
