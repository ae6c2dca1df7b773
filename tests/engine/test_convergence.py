import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import solver as th
from tests.problems import F64, NIST, TIGHT, Graph, exponential, exponential_data, nist_problem, tensor, vector_problem

CONVERGED = th.NonlinearOptimizerStatus.CONVERGED
METHODS = [
    (th.GaussNewton, {}),
    (th.GaussNewton, {"line_search": True}),
    (th.LevenbergMarquardt, {}),
    (th.LevenbergMarquardt, {"adaptive_damping": True}),
    (th.Dogleg, {}),
]


def test_nist_values_and_standard_deviations(data):
    digits = {}
    for name in NIST:
        objective, certified, deviations = nist_problem(data(f"nist/{name}.dat"))
        optimizer = th.LevenbergMarquardt(objective, abs_err_tolerance=0, rel_err_tolerance=1e-15, max_iterations=2000)
        info = optimizer.optimize()
        worst = (objective.optim_vars["x"].tensor / certified - 1).abs().amax(1)
        digits[name] = (-worst.log10()).clamp(max=11).tolist()
        variance = 2 * info.last_err[:, None] / (objective.dim() - len(certified))
        found = (variance * optimizer.covariance("x").diagonal(dim1=1, dim2=2)).sqrt()
        # Lanczos1's data are exact, so that its residual variance is the round-off of the fit.
        torch.testing.assert_close(found, deviations.expand(2, -1), rtol=1e-2 if name == "Lanczos1" else 1e-4, atol=0)
    assert {name: found for name, found in digits.items() if min(found) < 4} == {}
    assert np.mean(list(digits.values())) >= 9


@pytest.mark.parametrize(
    ("name", "optimum"),
    [
        ("sphere2500", 675.70096),
        ("parking-garage", 0.6341924),
        ("smallGrid3D", 517.92533),
        ("intel", 22.502117),
        ("manhattanOlson3500", 73.039364),
        ("CSAIL", 20.275442),
    ],
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(F64, 1e-5), (torch.float32, 1e-3)])
def test_pose_graphs_with_default_options(data, name, optimum, dtype, tolerance):
    info = th.LevenbergMarquardt(th.io.read(data(f"posegraph/{name}.g2o")).objective(dtype=dtype)).optimize()
    assert info.last_err.item() == pytest.approx(optimum, rel=tolerance) and info.status[0] is CONVERGED


@given(st.sampled_from(METHODS), st.integers(0, 999))
def test_a_batch_equals_its_elements_one_by_one(method, seed):
    y = exponential_data(4, seed=seed)
    start = 0.5 + 1.5 * torch.rand(4, 2, dtype=F64, generator=torch.Generator().manual_seed(seed))
    layer = th.TheseusLayer(method[0](vector_problem(exponential, start, 6, data={"y": y}), rel_err_tolerance=1e-5))
    together, info = layer({}, method[1])
    for b in range(4):
        alone, own = layer({"x": start[b : b + 1], "y": y[b : b + 1]}, method[1])
        torch.testing.assert_close(together["x"][b], alone["x"][0], atol=1e-10, rtol=0)
        assert (info.iterations[b], info.status[b]) == (own.iterations[0], own.status[0])


@given(st.sampled_from([th.SE2, th.SE3, th.Point2]), st.integers(0, 999))
def test_sparse_equals_dense(kind, seed):
    graph, results = Graph(kind, n=30, seed=seed), []
    for solver in (th.BlockCholeskySolver, th.CholeskyDenseSolver):
        results.append(th.TheseusLayer(th.GaussNewton(graph.objective(), solver, max_iterations=2))()[0]["poses"])
    torch.testing.assert_close(*results, atol=1e-8, rtol=0)


def test_the_solver_is_chosen_by_size():
    assert "dense_cholesky" in th.GaussNewton(Graph(n=4).objective()).explain()
    assert "block_cholesky" in th.GaussNewton(Graph(n=100).objective()).explain()


@pytest.mark.parametrize(("optimizer", "options"), METHODS)
def test_zero_tolerances_run_every_iteration(optimizer, options):
    info = optimizer(vector_problem(lambda x: x - 1, [[0.0]], 1), max_iterations=70, **TIGHT).optimize(**options)
    assert info.iterations.item() == 70 and info.status[0] is th.NonlinearOptimizerStatus.MAX_ITERATIONS


@pytest.mark.parametrize(("optimizer", "options"), METHODS[1:])
def test_arctangent_from_afar(native, optimizer, options):
    out, info = th.TheseusLayer(optimizer(vector_problem(torch.atan, [[3.0], [0.5]], 1, native)))({}, options)
    assert out["x"].abs().max() < 2e-5 and all(info.status == CONVERGED)


def test_heavy_damping_is_not_convergence():
    optimizer = th.LevenbergMarquardt(vector_problem(lambda x: x - 1, [[0.0]], 1), max_iterations=40)
    assert th.TheseusLayer(optimizer)({}, {"damping": 1e14})[0]["x"].item() == pytest.approx(1, abs=2e-5)


def test_a_trial_point_that_is_not_finite_is_a_rejected_step(native):
    a = tensor([[0.1]]).requires_grad_()
    objective = vector_problem(lambda x, a: x.log() - a.log(), [[20.0]], 1, native, {"a": a})
    x = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=60, abs_err_tolerance=1e-24))()[0]["x"]
    assert x.item() == pytest.approx(0.1) and torch.autograd.grad(x, a)[0].item() == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize(("dtype", "degree"), [(F64, 12), (torch.float32, 5)])
@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt])
def test_a_fit_too_ill_conditioned_for_its_normal_equations(optimizer, dtype, degree):
    powers = torch.vander(torch.linspace(0, 1, 40, dtype=dtype), degree + 1)
    assert torch.linalg.cond(powers.double()) ** 2 * torch.finfo(dtype).eps > 1
    truth = torch.cos(torch.arange(degree + 1, dtype=dtype))[None]
    objective = vector_problem(lambda x: x @ powers.T - truth @ powers.T, 0 * truth, 40)
    out, info = th.TheseusLayer(optimizer(objective, abs_err_tolerance=0, max_iterations=60))()
    assert (out["x"] - truth).abs().max() < 1e-3 and info.status[0] is CONVERGED


@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt])
def test_an_exact_fit_converges_at_round_off(optimizer):
    t = torch.linspace(0, 2, 50)
    objective = vector_problem(
        lambda p: p[:, :1] * torch.exp(-p[:, 1:] * t) - (1e3 * (-1.3 * t).double().exp()).float(),
        torch.tensor([[900.0, 1.0]]),
        50,
    )
    out, info = th.TheseusLayer(optimizer(objective))()
    assert info.status[0] is CONVERGED and out["x"][0].tolist() == pytest.approx([1e3, 1.3], rel=1e-6)


def test_a_small_trust_region_is_not_convergence():
    objective = vector_problem(lambda x: x - 1e6, torch.zeros(1, 1), 1)
    assert th.TheseusLayer(th.Dogleg(objective, max_iterations=50))()[0]["x"].item() == 1e6


@pytest.mark.parametrize("kind", [th.SE2, th.SE3, th.Sim3])
@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("mode", ["unroll", "implicit"])
def test_a_graph_without_an_anchor_neither_drifts_nor_spoils_the_gradient(kind, dtype, mode):
    """A robust loss takes many good steps, each of which lowers the damping."""
    graph = Graph(kind, n=6, batch=4, noise=0.1)

    def run(dtype, mode, anchored):
        objective, measured = graph.objective(loss=th.CauchyLoss, anchored=anchored).to(dtype), graph.measured.to(dtype)
        layer = th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=30, **TIGHT))
        poses = layer({"measured": (measured := measured.clone().requires_grad_())}, {"backward_mode": mode})[0][
            "poses"
        ]
        graph.flat(poses[:, 1:2]).local(graph.flat(poses[:, 3:4])).sum().backward()
        return poses.detach().double(), measured.grad.double()

    (poses, gradient), (_, expected) = run(dtype, mode, False), run(F64, "implicit", True)
    assert poses.abs().max() < 3 * graph.start.abs().max()
    assert (gradient - expected).norm() < 1e-2 * expected.norm()


@pytest.mark.parametrize(("dtype", "degree", "slack"), [(torch.float32, 6, 1e-2), (F64, 14, 1e-4)])
def test_damping_falls_below_epsilon_where_it_holds_the_steps_back(dtype, degree, slack):
    t = torch.linspace(0, 1, 60, dtype=F64)
    powers, y = t[:, None] ** torch.arange(degree + 1), (9 * t).sin()
    least = (powers @ torch.linalg.lstsq(powers, y[:, None], driver="gelsd").solution[:, 0] - y).square().sum() / 2
    powers, y = powers.to(dtype), y.to(dtype)
    objective = vector_problem(lambda x: x @ powers.T - y, torch.zeros(1, degree + 1, dtype=dtype), 60)
    info = th.LevenbergMarquardt(objective, max_iterations=25, abs_err_tolerance=0).optimize()
    assert float(info.last_err) == pytest.approx(float(least), rel=slack)


def test_float32_covariances_of_a_long_graph(data):
    graph, variances = th.io.read(data("posegraph/intel.g2o")), []
    for dtype in (torch.float32, F64):
        optimizer = th.LevenbergMarquardt(objective := graph.objective(dtype=dtype))
        optimizer.optimize()
        scale = torch.ones((), dtype=dtype, requires_grad=True)
        objective.update({"weights": scale * objective.aux_vars["weights"].tensor})
        variances.append(optimizer.covariance("poses").diagonal(dim1=2, dim2=3).double())
        last = variances[-1][0, -1].sum()  # It goes with the inverse square of the weights.
        assert float(torch.autograd.grad(last.log(), scale)[0]) == pytest.approx(-2, rel=1e-4)
    torch.testing.assert_close(*variances, rtol=5e-3, atol=0)


def test_an_unrolled_gradient_reaches_a_soft_mode_that_carries_no_cost():
    """A chain that starts at its solution but for one stiff error. Its end moves one for one with each step."""
    n = 4000
    steps = torch.zeros(1, n - 1, 1, requires_grad=True)
    start = torch.zeros(1, n, 1)
    start[0, n // 2 : n // 2 + 3, 0] = torch.tensor([1.0, -2, 1])
    x, objective = th.Array(th.Vector, start, "x"), th.Objective()
    objective.add(th.Between(x[:-1], x[1:], th.Array(th.Vector, steps), th.ScaleCostWeight(1.0)))
    objective.fix(x[0])
    th.TheseusLayer(th.LevenbergMarquardt(objective, max_iterations=4, **TIGHT))()[0]["x"][0, -1].sum().backward()
    torch.testing.assert_close(steps.grad, torch.ones_like(steps), rtol=1e-2, atol=0)


def test_exact_data_converges_while_a_coordinate_creeps_towards_zero(tmp_path):
    sightings = ["0 10 1 2", "0 11 3 -1", "0 12 4 4", "1 10 0 2", "1 11 2 -1", "1 12 3 4"]
    (path := tmp_path / "exact.g2o").write_text("".join(f"EDGE_SE2_XY {row} 1 0 1\n" for row in sightings))
    objective = th.io.read(path).objective(init="chordal")
    assert th.LevenbergMarquardt(objective).optimize().status[0] is CONVERGED
    torch.testing.assert_close(objective.optim_vars["poses"].tensor[0, 1], tensor([1, 0, 1, 0]), rtol=0, atol=1e-14)
