"""What a GPU's time goes to can be counted without one: levels, launches, waits and bytes."""

import contextlib
import sys
import warnings

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import solver as th
from benchmarks.gpu import make_graphs
from solver import _sparse as sparse
from solver._engine import to_device
from solver._sparse import Pattern, backend, memory, symbolic
from tests.cuda.test_layer import check, pose_graph
from tests.sparse import problems as p


def with_loops(poses):
    return Pattern(np.full(poses, 6), [np.stack(make_graphs(poses, 1)[:2], 1)])


def chain(poses):
    return Pattern(np.full(poses, 6), [np.c_[: poses - 1, 1:poses]])


def launches(host):
    return host.load()[1].shim_launches()


@pytest.fixture
def emulated(host):
    with host.serving() as device:
        sparse.block_cholesky(p.random_jacobian(chain(2)))
        yield device


@pytest.mark.parametrize(("make", "poses", "levels"), [(chain, 1000, 11), (with_loops, 2048, 17)])
def test_the_tree_is_low(emulated, monkeypatch, make, poses, levels):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    pattern = make(poses)
    assert backend.cholesky(pattern, emulated).levels <= levels
    assert 1 < symbolic.ordering(pattern, True).flops / symbolic.ordering(pattern).flops < 3


def dense_front(unknowns):
    return Pattern(np.full(unknowns // 6, 6), [np.stack(np.triu_indices(unknowns // 6, 1), 1)])


def test_the_tables_of_a_dense_front_grow_with_its_area_and_count_as_memory(emulated, monkeypatch):
    small, large = (backend.cholesky(dense_front(n), emulated).table_bytes for n in (600, 2400))
    assert large <= 1.02 * 4**2 * small
    pattern = dense_front(600)
    monkeypatch.setattr(memory, "capacity", lambda device: 8 * symbolic.ordering(pattern).nonzeros + small / 2)
    with pytest.raises(RuntimeError, match="not enough memory.*with its tables"):
        sparse.block_cholesky(p.random_jacobian(pattern, batch=1, rows=1))


class Operations(TorchDispatchMode):
    """Notes torch's operations that would launch a kernel, and the bytes of the largest allocation."""

    def __init__(self):
        super().__init__()
        self.seen, self.largest = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if "empty" in op.name():
            self.largest = max(self.largest, result.nbytes)
        elif not op.is_view and op is not torch.ops.aten._unsafe_view.default:
            self.seen.append(op.name())
        return result


def test_the_scratch_of_many_right_hand_sides_is_bounded(emulated, monkeypatch):
    monkeypatch.setattr("solver._sparse.cuda._SCRATCH_VALUES", 5000)
    matrix = p.random_jacobian(p.bundle_pattern(cameras=6, points=14, views=6), rows=2)
    damping = p.random_damping(matrix)
    factor, rhs = sparse.block_cholesky(matrix, damping), p.random_vector(matrix, 8)
    with Operations() as operations:
        x = factor.solve(rhs)
    assert x.nbytes < operations.largest <= 8 * 5000
    p.assert_near(x, torch.linalg.solve(p.dense_system(matrix, damping), rhs))


def solving_loops(device, poses, batch, iterations, **options):
    first, second, _, start, measured = make_graphs(poses, batch)
    poses, objective = th.Array(th.SE3, start.to(device), name="poses"), th.Objective(dtype=start.dtype).to(device)
    objective.add(
        th.Between(poses[first], poses[second], th.Array(th.SE3, measured.to(device)), th.ScaleCostWeight(1.0))
    )
    objective.add(th.Difference(poses[0], th.SE3(tensor=poses.tensor[:, 0]), th.ScaleCostWeight(1.0)))
    options = {"max_iterations": iterations, "abs_err_tolerance": 0, "rel_err_tolerance": 0, **options}
    layer, inputs = th.TheseusLayer(th.LevenbergMarquardt(objective, **options)), {"poses": poses.tensor}
    return lambda: layer(inputs)[1]


def test_an_iteration_on_256_poses_is_40_launches(host, emulated):
    """The size matters only to the factorisation and the solve, and a larger batch gives those no more launches."""

    def count(work):
        before = launches(host)
        with Operations() as operations:
            work()
        return launches(host) - before + len(operations.seen)

    def linear_solve(poses, batch):
        matrix = p.random_jacobian(with_loops(poses), batch=batch, rows=1)
        damping = p.random_damping(matrix)
        backend.cholesky(matrix.pattern, emulated)
        return count(lambda: sparse.block_cholesky(matrix, damping).solve(damping))

    solving_loops(emulated, 16, 2, 1)()
    few, many = (count(solving_loops(emulated, 16, 2, iterations)) for iterations in (2, 6))
    assert 20 < (many - few) / 4 - linear_solve(16, 2) + linear_solve(256, 32) <= 40


def test_time_is_booked_where_the_device_spends_it(emulated):
    """The emulated device's clock counts a millisecond for each launch. Both groups are linearised, and evaluated."""
    few, many = (solving_loops(emulated, 16, 1, iterations)().seconds for iterations in (1, 5))
    assert many["residuals and Jacobians"] - few["residuals and Jacobians"] == pytest.approx(4 * 7e-3)


class Reads(TorchFunctionMode):
    """Notes the calls that would make the host wait for a GPU."""

    WAITING = {"cpu", "item", "tolist", "nonzero", "allclose", "equal", "__bool__", "__int__", "__float__", "__index__"}

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if getattr(func, "__name__", "") in self.WAITING:
            self.seen.append(func)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def synchronisations(device):
    if device.type == "cpu":
        with Reads() as reads:
            yield reads.seen
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


def waits_in_four_iterations(kernels, optimizer, mode):
    counts = []
    with kernels() as device:
        for iterations in 2, 6:
            layer, inputs = pose_graph(device, optimizer=optimizer, max_iterations=iterations)
            layer(inputs, {"backward_mode": mode})
            with synchronisations(device) as seen:
                layer(inputs, {"backward_mode": mode})
            counts.append(len(seen))
    return counts[1] - counts[0]


@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt, th.Dogleg])
def test_the_host_waits_once_in_four_iterations(kernels, optimizer):
    assert waits_in_four_iterations(kernels, optimizer, "implicit") == 1


@pytest.mark.parametrize(("optimizer", "waits"), [(th.GaussNewton, 1), (th.LevenbergMarquardt, 2)])
def test_with_a_graph_the_host_waits_in_each_iteration(kernels, optimizer, waits):
    """One brings the terminations. Levenberg-Marquardt also asks whether any element needs the acceleration."""
    assert waits_in_four_iterations(kernels, optimizer, "unroll") == 4 * waits


@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt, th.Dogleg])
@pytest.mark.parametrize("limit", [5, 40])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_steps_that_are_queued_ahead_change_no_outcome(kernels, optimizer, limit):
    """Elements stop, fail, and need the acceleration or the check of convergence, each at its own iteration."""
    start = torch.tensor([[1.0, 1], [1.1, 1.2], [-1.2, 1], [30, -50], [torch.nan, 0], [0, 0], [-6, 9]]).double()

    def rosenbrock(unknowns, _):
        x, y = unknowns[0].tensor.unbind(1)
        return torch.stack([10 * (y - x * x), 1 - x, 0.1 * y], 1)

    def step(device):
        x, objective = th.Vector(tensor=start.to(device)), th.Objective(dtype=start.dtype).to(device)
        objective.add(th.AutoDiffCostFunction([x], rosenbrock, 3))
        info = optimizer(objective, max_iterations=limit).optimize()
        return [x.tensor.cpu().nan_to_num(0), info.iterations, torch.tensor([s.value for s in info.status])]

    check(kernels, step)


@pytest.mark.cuda
def test_the_loop_copies_from_pinned_memory(gpu):
    rows, like = np.arange(3), torch.ones(3, device=gpu)
    with synchronisations(gpu) as seen:
        copy = to_device(rows, like)
    assert not seen and copy.tolist() == [0, 1, 2]


@pytest.mark.cuda
def test_hidden_waits_are_counted_and_mixed_devices_refused(gpu):
    x = torch.ones(3, device=gpu)
    with synchronisations(gpu) as seen:
        torch.ones(3).to(gpu)
    assert len(seen) == 1
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
