"""The library's features give on the device what they give on the CPU, whatever torch's global settings."""

import contextlib
import threading
import warnings

import numpy as np
import pytest
import torch

import solver as th
from solver import lie
from solver._engine import solving
from tests.core import test_index as graphs
from tests.cuda.test_layer import check, pose_graph
from tests.problems import F64

IMPLICIT = {"backward_mode": "implicit"}


def moved(inputs, device):
    return {name: x.to(device) for name, x in inputs.items()}


def on_cpu(*tensors):
    return [x.detach().cpu() for x in tensors]


def with_gradients(value, *leaves):
    return on_cpu(value, *torch.autograd.grad(value.nan_to_num(0).sin().sum(), leaves))


@pytest.mark.parametrize("mode", ["unroll", "implicit"])
@pytest.mark.parametrize("each", [False, True], ids=["one graph", "a graph for each element"])
def test_graphs_that_change_between_calls(kernels, each, mode):
    batches = [graphs.graph(seed, n, batch=2) for seed, n in enumerate((20, 7))]
    if each:
        batches = [graphs.padded([graphs.graph(n, n), graphs.graph(1, 9, loops=1)]) for n in (20, 6)]

    def step(device):
        layer, found = graphs.layer_for(graphs.graph(0, 4), th.LevenbergMarquardt).to(device), []
        layer.optimizer.set_params(max_iterations=3)
        for inputs in batches:
            inputs = graphs.learned(moved(inputs, device))
            poses = layer(inputs, {"backward_mode": mode})[0]["poses"]
            found += with_gradients(poses, inputs["measured"], inputs["weights"])
        return [x.nan_to_num(0) for x in found]

    check(kernels, step)


def nearest(device, goal, **options):
    x = th.Vector(tensor=torch.full_like(goal, 0.1).detach(), name="x")
    objective = th.Objective(dtype=goal.dtype, **options).to(device)
    return x, objective


def test_constraints(kernels):
    def outside_circle(unknowns, _):
        return unknowns[0].tensor.square().sum(1, keepdim=True) - 1

    with kernels() as device:
        goal = torch.tensor([[3.0, 4], [0.3, 0.2]], dtype=F64).to(device).requires_grad_()
        x, objective = nearest(device, goal)
        objective.add(th.Difference(x, th.Vector(tensor=goal), th.ScaleCostWeight(1.0)))
        objective.add_constraint(th.AutoDiffCostFunction([x], outside_circle, 1), "<=")
        actual = with_gradients(th.TheseusLayer(th.LevenbergMarquardt(objective))({}, IMPLICIT)[0]["x"], goal)
    goal = goal.detach().cpu().requires_grad_()
    expected = with_gradients(goal / goal.norm(dim=1, keepdim=True).clamp(min=1), goal)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


def test_a_step_within_bounds_takes_as_many_passes_as_on_the_cpu(kernels):
    matrix, goal = torch.randn(6, 14, 12, dtype=F64), 9 * torch.randn(6, 14, dtype=F64)

    def residual(unknowns, known):
        return (known[0].tensor * unknowns[0].tensor[:, None]).sum(2) - known[1].tensor

    def step(device):
        x, objective = nearest(device, matrix[:, 0].to(device))
        known = [th.Variable(t.to(device)) for t in (matrix, goal)]
        objective.add(th.AutoDiffCostFunction([x], residual, 14, aux_vars=known))
        objective.set_bounds(x, -2.0, 2.0)
        return [
            on_cpu(th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=n))()[0]["x"])[0] for n in (1, 9)
        ]

    check(kernels, step)


def test_float32_falls_back_on_float64(kernels):
    """The weak row is lost in float32's normal equations, and not in its Jacobian."""

    def residual(unknowns, _):
        a, b = unknowns[0].tensor.unbind(1)
        return torch.stack([a + b - 3, 1e-4 * (a - b + 1)], 1)

    with kernels() as device:
        x, objective = nearest(device, torch.ones(2, 2).to(device))
        objective.add(th.AutoDiffCostFunction([x], residual, 2))
        info = th.GaussNewton(objective, max_iterations=2).optimize()
    assert info.iterations.max() <= 2
    torch.testing.assert_close(x.tensor.cpu(), torch.tensor([[1.0, 2]] * 2), atol=1e-3, rtol=0)


def test_covariances_and_their_gradients(kernels):
    def step(device):
        layer, inputs = pose_graph(device, max_iterations=1)
        with torch.no_grad():
            layer(inputs)
        layer.objective.update({"weight": inputs["weight"]})
        poses = layer.objective.optim_vars["poses"]
        blocks = torch.cat([layer.optimizer.covariance(poses), layer.optimizer.covariance(poses[[1, 2]], poses[7])], 1)
        return with_gradients(blocks, inputs["weight"])

    check(kernels, step)


@pytest.mark.parametrize("kind", ["grid_sample", "gather", "a column for each element"])
def test_look_ups(kernels, kind):
    axis = torch.linspace(-1, 1, 9, dtype=F64)
    table = torch.stack(torch.meshgrid(axis, axis, indexing="xy")) + 0.03 * torch.randn(3, 2, 9, 9, dtype=F64)

    def step(device):
        learned, columns = table.to(device).requires_grad_(), torch.tensor([4, 0, 2]).to(device)

        def residual(unknowns, known):
            x, values = unknowns[0].tensor, known[0].tensor
            if kind == "grid_sample":
                return torch.nn.functional.grid_sample(values, x[:, None, None], align_corners=True).flatten(1) - 0.3
            if kind == "gather":
                return x - values[:, :, 5].gather(2, (4 + 4 * x.detach()).clamp(0, 8).long()[..., None])[..., 0]
            return x - values[torch.arange(3, device=x.device), :, 1, columns]

        x, objective = nearest(device, learned[:, :, 0, 0])
        objective.add(th.AutoDiffCostFunction([x], residual, 2, aux_vars=[th.Variable(learned)]))
        return with_gradients(th.TheseusLayer(th.GaussNewton(objective, max_iterations=3))()[0]["x"], learned)

    expected = step(torch.device("cpu"))
    with kernels() as device:  # Torch's own look-ups add their gradients in no fixed order.
        torch.testing.assert_close(step(device), expected)


@contextlib.contextmanager
def by_default(device):
    torch.set_default_device(device)
    try:
        yield
    finally:
        torch.set_default_device(None)


@pytest.mark.cuda
@pytest.mark.parametrize("native", [True, False], ids=["native", "eager"])
def test_outlier_rejection_under_a_default_device(gpu, native):
    def residual(unknowns, known):
        return unknowns[0].tensor - known[0].tensor

    with by_default(gpu):
        samples = th.Array(th.Variable, torch.tensor([[[0.99], [1.0], [1.01], [40.0]]], dtype=F64))
        x, objective = nearest(gpu, samples.tensor[:, 0], native=native)
        cost = th.AutoDiffCostFunction([x], residual, 1, aux_vars=[samples])
        radius, control = (th.Variable(torch.ones(1, 1, dtype=F64)) for _ in range(2))
        objective.add(th.GNCRobustCostFunction(cost, th.GemanMcClureLoss, radius, control, name="samples"))
        optimizer = th.GraduatedNonConvexity(th.LevenbergMarquardt(objective), factor=10)
        info = optimizer.optimize(track_best_solution=True, track_err_history=True, track_state_history=True)
    assert info.inliers["samples"].tolist() == [[True, True, True, False]] and abs(x.tensor.item() - 1) < 1e-3
    assert info.iterations.is_cpu and info.best_iter.is_cpu and info.err_history.is_cpu


GRAPH = "VERTEX_SE2 0 0 0 0\nVERTEX_XY 9 1 1\nEDGE_SE2_XY 1 9 0 1.1 1 0 1\nEDGE_SE2_XY 0 9 1 1 1 0 1\n" + "".join(
    f"EDGE_SE2 {i} {j} {x} 0 0.1 1 0 0 1 0 1\n" for i, j, x in [(0, 1, 1), (1, 2, 1), (0, 2, 2.1)]
)


def bundle_text():
    rng, pairs = np.random.default_rng(0), [(camera, point) for camera in range(3) for point in range(8)]
    cameras, points = np.array([[0, 0, 0, x, 0, -9, 100, 0, 0] for x in (-1, 0, 1)]), rng.standard_normal((8, 3))
    seen = [points[point] + cameras[camera, 3:6] for camera, point in pairs]
    pixels = [-100 * p[:2] / p[2] + 0.1 * rng.standard_normal(2) for p in seen]
    lines = [f"{camera} {point} {u} {v}" for (camera, point), (u, v) in zip(pairs, pixels)]
    return "\n".join(["3 8 24", *lines, *map(str, [*cameras.ravel(), *points.ravel()])]) + "\n"


@pytest.mark.cuda
@pytest.mark.parametrize(("kind", "options"), [("g2o", {"init": "tree"}), ("g2o", {"init": "chordal"}), ("bal", {})])
@pytest.mark.filterwarnings("ignore::solver.io.DataWarning")
def test_files_under_a_default_device(gpu, tmp_path, kind, options):
    (path := tmp_path / f"problem.{kind}").write_text(GRAPH if kind == "g2o" else bundle_text())

    def solved():
        problem = th.io.read(path)
        objective = problem.objective(loss="huber", **options)
        cost = th.LevenbergMarquardt(objective, max_iterations=2).optimize().last_err
        th.io.write(tmp_path / f"solved.{kind}", problem.with_solution(objective))
        return cost

    with by_default(gpu):
        actual = solved()
    assert actual.device.type == gpu.type
    torch.testing.assert_close(actual.cpu(), solved())


@contextlib.contextmanager
def tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.cuda
def test_tf32_reaches_neither_a_solve_nor_the_geometry(gpu):
    matrix, x = torch.randn(4, 128, 64).to(gpu), torch.randn(4, 64, 1).to(gpu)
    y, rotations = (matrix * x.mT).sum(2), lie.so3.exp(torch.randn(500, 3)).to(gpu)

    def residual(unknowns, known):
        return (known[0].tensor @ unknowns[0].tensor[..., None])[..., 0] - known[1].tensor

    with tf32(), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # Such as that a rotation had to be normalised.
        found, objective = nearest(gpu, x[..., 0], native=False)
        objective.add(th.AutoDiffCostFunction([found], residual, 128, aux_vars=[th.Variable(matrix), th.Variable(y)]))
        th.GaussNewton(objective, max_iterations=2).optimize()
        squared = th.SO3(tensor=lie.so3.compose(rotations, rotations)).tensor
        assert torch.get_float32_matmul_precision() == "high"
    torch.testing.assert_close(found.tensor.cpu(), x[..., 0].cpu(), atol=1e-5, rtol=0)
    torch.testing.assert_close(squared.cpu(), rotations.cpu() @ rotations.cpu(), atol=1e-6, rtol=0)


def test_precision_is_restored_when_the_last_of_two_threads_leaves_its_solve():
    entered, release = threading.Event(), threading.Event()

    def other():
        with solving(torch.device("cpu")):
            entered.set()
            release.wait()

    with tf32():
        with pytest.raises(KeyError), solving(torch.device("cpu")):
            (thread := threading.Thread(target=other)).start()
            entered.wait()
            raise KeyError
        during = torch.get_float32_matmul_precision()
        release.set()
        thread.join()
        assert (during, torch.get_float32_matmul_precision()) == ("highest", "high")


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch 2.9 added these settings")
def test_precision_that_was_set_by_back_end_is_restored():
    parts = torch.backends.cuda.matmul, torch.backends.cudnn.conv
    before = parts[0].fp32_precision
    parts[0].fp32_precision = "tf32"
    try:
        with solving(torch.device("cuda")):
            assert [part.fp32_precision for part in parts] == ["ieee"] * 2
        assert [part.fp32_precision for part in parts] == ["tf32"] * 2 and torch.backends.cudnn.allow_tf32
    finally:
        parts[0].fp32_precision = before


def test_a_free_gauge_is_pinned_as_on_the_cpu_though_the_order_differs(kernels):
    inputs = graphs.graph(0, 60)

    def step(device):
        layer = graphs.layer_for(inputs, th.LevenbergMarquardt).to(device)
        learned = graphs.learned(moved({**inputs, "anchor": inputs["anchor"][:0]}, device))
        return with_gradients(layer(learned, IMPLICIT)[0]["poses"], learned["measured"])

    check(kernels, step, 1e-6)
