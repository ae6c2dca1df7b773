"""The extension: its layout, threads, instruction sets and boundary."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from solver._sparse import Pattern, _native, block_cholesky, ordering, symbolic
from tests.sparse import problems as p


@given(st.integers(0, 10**6))
def test_the_documented_layout_is_enough_to_factor(seed):
    """Level by level in NumPy, as another back end would."""
    matrix = p.random_jacobian(p.random_pattern(seed, 10 + seed % 60, costs=70), batch=1)
    layout, size = symbolic.analyse(matrix.pattern), matrix.pattern.size
    lower, panels = np.zeros((size, size)), {}
    for begin, end in zip(layout.level_starts, layout.level_starts[1:]):
        finished = dict(panels)
        for s in layout.levels[begin:end]:
            column, width, height, _, rows, _, *ranges = layout.supernodes[s]
            panel = np.eye(height, width)
            for _, i, j, h, w, first, last in layout.tiles[ranges[2] : ranges[3]]:
                for group, cost, a, b in layout.terms[first:last]:
                    block = matrix.blocks[group][0, cost].numpy()
                    panel[i : i + h, j : j + w] += block[:, a : a + h].T @ block[:, b : b + w]
            for source, row, columns, first, last in layout.updates[ranges[0] : ranges[1]]:
                places = np.concatenate([np.arange(to, to + length) for _, to, length in layout.runs[first:last]])
                below = finished[source][row:]
                panel[np.ix_(places, places[:columns])] -= below @ below[:columns].T
            square = np.linalg.cholesky(panel[:width])
            panels[s] = np.concatenate([square, np.linalg.solve(square, panel[width:].T).T])
            lower[layout.rows[rows : rows + height], column : column + width] = panels[s]
    system = p.dense_system(matrix)[0].numpy() + np.eye(size)
    np.testing.assert_allclose(lower @ lower.T, system[np.ix_(layout.permutation, layout.permutation)], atol=1e-10)


@given(st.integers(0, 10**6))
def test_fill_equals_that_of_plain_elimination(seed):
    rng = np.random.default_rng(seed)
    sizes, edges, order = rng.integers(1, 4, 30), rng.integers(0, 30, (40, 2)), rng.permutation(30)
    groups = [edge[None] for edge in edges] + [np.array([[block]]) for block in range(30)]
    linked = np.eye(30, dtype=bool)
    linked[edges[:, 0], edges[:, 1]] = linked[edges[:, 1], edges[:, 0]] = True
    blocks = np.repeat(order, sizes[order])
    linked = linked[np.ix_(blocks, blocks)]
    for j in range(len(linked)):
        linked[j:, j:] |= np.outer(linked[j:, j], linked[j:, j])
    counts = np.tril(linked).sum(0)
    assert _native.Graph(_native.Structure(sizes, groups)).fill(order) == (counts.sum(), (counts**2).sum())


def test_a_trajectory_with_a_shared_unknown_has_linear_fill():
    count = 5000
    edges = np.stack([np.arange(count - 1), np.arange(1, count), np.full(count - 1, count)], 1)
    assert symbolic.ordering(Pattern(np.ones(count + 1, int), [edges])).nonzeros == 3 * count


def test_points_are_eliminated_before_cameras():
    layout = symbolic.analyse(p.bundle_pattern(cameras=6, points=200, views=2))
    _, widths, heights = layout.supernodes[:-1, :3].T
    assert widths.sum() >= 190 * 3 and (heights - widths).max() <= 2 * 9 and layout.supernodes[-1, 2] <= 6 * 9 + 3


def test_depths_with_the_same_neighbours_share_supernodes():
    assert len(symbolic.analyse(p.AWKWARD["twin depths"]()).supernodes) <= 10


def test_nested_dissection_competes_on_a_mesh(monkeypatch):
    pytest.importorskip("pymetis")
    by_degree = symbolic.ordering(p.grid_pattern(100)).flops
    monkeypatch.setattr(ordering, "_DISSECTION_FLOPS_PER_EDGE", 0)
    assert symbolic.ordering(p.grid_pattern(100)).flops <= by_degree
    graph = ordering.block_graph(p.grid_pattern(100))
    assert symbolic._graph(p.grid_pattern(100)).fill(ordering._nested_dissection(graph))[1] < 1.5 * by_degree


@pytest.mark.parametrize("batch", [1, 3, 16])
def test_results_do_not_depend_on_threads(batch):
    matrix = p.random_jacobian(p.grid_pattern(24), batch)
    damping, rhs, results, before = p.random_damping(matrix), p.random_vector(matrix), [], torch.get_num_threads()
    try:
        for threads in 1, 2, 2, 5:
            torch.set_num_threads(threads)
            factor = block_cholesky(matrix, damping)
            results.append([factor.solve(rhs), factor.inverse_blocks(np.arange(576)), matrix.apply(rhs)])
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for result in results for a, b in zip(result, results[0]))
    p.assert_near(matrix.apply(results[0][0]) + damping * results[0][0], rhs)


def check_kernels():
    from tests.sparse import test_factorisers as laws
    from tests.sparse.test_matrix import check_products

    torch.manual_seed(0)
    for make in p.AWKWARD.values():
        for dtype in torch.float32, torch.float64:
            matrix = p.random_jacobian(make(), dtype=dtype)
            check_products(matrix)
            laws.check_solve(block_cholesky, matrix, hessian=dtype == torch.float32, fix=True)
    laws.test_inverse_and_its_blocks(block_cholesky, "grid")
    laws.test_poison_stays_in_its_coordinate(block_cholesky, float("nan"), "grid")
    print(_native.isa())


@pytest.mark.parametrize("isa", ["portable", "avx2"])
@pytest.mark.slow
def test_narrower_instruction_sets(isa):
    command = [sys.executable, "-c", "from tests.sparse.test_native import check_kernels; check_kernels()"]
    environment = {**os.environ, "SOLVER_ISA": isa, "OMP_NUM_THREADS": "1"}
    run = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.strip() == ("portable" if _native.isa() == "portable" else isa)


def test_the_boundary_checks_its_arguments():
    matrix = p.random_jacobian(p.grid_pattern(2))
    structure, layout = symbolic.structure(matrix.pattern), symbolic.analyse(matrix.pattern)
    graph, blocks, x = _native.Graph(structure), list(matrix.blocks), p.random_vector(matrix)
    values, flags = x.new_zeros(2, layout.storage), (x > 0, torch.ones(2, dtype=torch.bool))
    for call, message in [
        (lambda: _native.Structure(np.array([1]), [np.array([[1]])]), "out of range"),
        (lambda: _native.Structure(np.array([1, 2]), [np.array([[0], [1]])]), "mixes block sizes"),
        (lambda: _native.Structure(np.array([2**31]), []), "too large"),
        (lambda: _native.Symbolic(structure, graph, np.array([0, 1, 1, 2])), "not a permutation"),
        (lambda: graph.fill(np.arange(3)), "every block"),
        (lambda: structure.matvec(blocks, x, [x.new_zeros(5)], 2, 1), "residuals holds 5 values"),
        (lambda: structure.rmatvec([], [], None, x, 2, 1), "each group"),
        (lambda: layout.factor([], blocks, None, None, 0, values, *flags, 2, 1), "square"),
        (lambda: layout.factor(blocks, [], x.float(), None, 0, values, *flags, 2, 1), "damping has the wrong dtype"),
        (lambda: layout.factor(blocks, [], None, None, 0, values[:1], *flags, 2, 1), "values holds"),
        (lambda: layout.solve(values, x.T, x, 2, 1), "not contiguous"),
        (lambda: layout.solve(values, x.to("meta"), x, 2, 1), "wrong device"),
        (lambda: layout.invert(values, np.array([4]), values, x, 2, 1), "out of range"),
        (lambda: layout.rows.fill(0), "read-only"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
