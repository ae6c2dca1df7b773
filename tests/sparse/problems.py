"""Seeded random problems, and a dense reference that shares no code with the package."""

import numpy as np
import torch

from solver._sparse import BlockJacobian, Pattern


def random_pattern(seed, blocks=40, sizes=(1, 2, 3, 6, 9), costs=40):
    """Mixed sizes and slot counts; some costs hold a block twice, and some blocks are untouched."""
    rng = np.random.default_rng(seed)
    block_sizes = rng.choice(sizes, blocks)
    groups = []
    for _ in range(rng.integers(1, 5)):
        count = rng.integers(1, costs + 1)
        slots = [np.flatnonzero(block_sizes == size) for size in rng.choice(block_sizes, rng.integers(1, 4))]
        groups.append(np.stack([rng.choice(candidates, count) for candidates in slots], 1))
    return Pattern(block_sizes, groups)


def grid_pattern(side, size=6):
    index = np.arange(side * side).reshape(side, side)
    pairs = [(index[:-1], index[1:]), (index[:, :-1], index[:, 1:])]
    edges = np.concatenate([np.stack([a.ravel(), b.ravel()], 1) for a, b in pairs])
    return Pattern(np.full(side * side, size), [edges])


def bundle_pattern(cameras=5, points=60, views=3, camera_sizes=(9,)):
    rng = np.random.default_rng(0)
    seen_by = np.concatenate([rng.choice(cameras, views, replace=False) for _ in range(points)])
    slots = [seen_by + part * cameras for part in range(len(camera_sizes))]
    slots.append(len(camera_sizes) * cameras + np.repeat(np.arange(points), views))
    return Pattern(np.concatenate([np.repeat(camera_sizes, cameras), np.full(points, 3)]), [np.stack(slots, 1)])


def _pattern(sizes, *groups):
    return Pattern(np.array(sizes), [np.array(group, int) for group in groups])


AWKWARD = {
    "one scalar": lambda: _pattern([1], [[0]]),
    "grid": lambda: grid_pattern(9),
    "bundle": bundle_pattern,
    "bundle with split cameras": lambda: bundle_pattern(camera_sizes=(6, 1, 2)),
    "wide blocks": lambda: _pattern([130, 5, 70], [[0, 1]], [[1, 2]], [[2, 2]]),
    "many wide costs": lambda: _pattern([50], [[0]] * 30),
    "hub": lambda: _pattern([1] * 201, [[i, i + 1, 200] for i in range(199)]),
    "twin depths": lambda: _pattern(
        [6] * 4 + [1] * 60, [[k // 30, 2 + e, 4 + k] for e in range(2) for k in range(60 - 7 * e)]
    ),
    "no links": lambda: _pattern([2] * 40, np.arange(40)[:, None]),
    "repeated pair": lambda: _pattern([2, 3, 2, 3], [[2, 1, 2, 1], [0, 3, 2, 1]]),
    "pair in some costs": lambda: _pattern([2] * 6, [[0, 1], [2, 3], [4, 5]], [[3]]),
    "empty groups": lambda: _pattern([2, 3], np.zeros((0, 2)), [[1, 0]], np.zeros((3, 0))),
}


def random_jacobian(pattern, batch=2, dtype=torch.float64, rows=None):
    shapes = [(len(group), rows or 1 + (g + 2) % 5, pattern.widths[g]) for g, group in enumerate(pattern.groups)]
    return BlockJacobian(pattern, tuple(torch.randn(batch, *shape, dtype=dtype) for shape in shapes))


def random_vector(matrix, *columns):
    return torch.randn(matrix.batch, matrix.pattern.size, *columns, dtype=matrix.dtype)


def random_damping(matrix):
    return 1 + torch.rand(matrix.batch, matrix.pattern.size, dtype=matrix.dtype)


def dense_jacobian(matrix):
    sizes = matrix.pattern.block_sizes
    starts = np.cumsum(sizes) - sizes
    parts = []
    for group, blocks in zip(matrix.pattern.groups, matrix.blocks):
        blocks = blocks.detach().double().numpy()
        part = np.zeros((*blocks.shape[:3], sizes.sum()))
        for cost, members in enumerate(group):
            column = 0
            for block in members:
                size = sizes[block]
                part[:, cost, :, starts[block] : starts[block] + size] += blocks[:, cost, :, column : column + size]
                column += size
        parts.append(torch.from_numpy(part).flatten(1, 2))
    return torch.cat(parts, 1)


def dense_system(matrix, damping=None):
    jacobian = dense_jacobian(matrix)
    return jacobian.mT @ jacobian + (0 if damping is None else torch.diag_embed(damping.double()))


def dense_inverse(system, deleted=None):
    """The inverse of what is left without the deleted coordinates, and zero at those."""
    inverse = torch.zeros_like(system)
    for b in range(len(system)):
        kept = torch.arange(system.shape[1]) if deleted is None else (~deleted[b]).nonzero()[:, 0]
        inverse[b, kept[:, None], kept] = torch.linalg.inv(system[b, kept[:, None], kept])
    return inverse


def assert_near(actual, expected, tolerance=None):
    tolerance = tolerance or (1e-10 if actual.dtype == torch.float64 else 2e-4)
    assert actual.shape == expected.shape
    if expected.numel():
        assert (actual - expected).abs().max() <= tolerance * expected.abs().max()
