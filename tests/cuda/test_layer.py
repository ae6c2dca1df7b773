"""Whole solves and their gradients equal the CPU back end's."""

import pytest
import torch

import solver as th
from solver import lie

POSES, BATCH = 12, 2
FIRST, SECOND = [*range(POSES - 1), 0, 2, 3, 0], [*range(1, POSES), 5, 9, 11, 5]
MODES = {
    "unroll": {},
    "implicit": {},
    "truncated": {"backward_num_iterations": 2},
    "dlm": {"dlm_epsilon": 1e-2},
    "first_order": {},
}


def pose_graph(device, dtype=torch.float64, optimizer=th.LevenbergMarquardt, anchored=True, **options):
    """The layer, its inputs, and the leaves to differentiate by."""
    generator = torch.Generator().manual_seed(0)

    def noise(count, scale):
        return lie.se3.exp(scale * torch.randn(BATCH, count, 6, generator=generator, dtype=torch.float64))

    truth = noise(POSES, 0.7)
    start = lie.se3.compose(truth, noise(POSES, 0.1))
    measured = lie.se3.compose(lie.se3.between(truth[:, FIRST], truth[:, SECOND]), noise(len(FIRST), 0.1))
    start, measured, anchor = (x.to(device, dtype) for x in (start, measured, truth[:, 0]))
    weight = torch.linspace(0.5, 2, 6, dtype=dtype, device=device)[None]
    poses, edges = th.Array(th.SE3, start, "poses"), th.Array(th.SE3, measured, "measured")
    objective = th.Objective(dtype=dtype).to(device)
    objective.add(th.Between(poses[FIRST], poses[SECOND], edges, th.DiagonalCostWeight(th.Variable(weight, "weight"))))
    if anchored:
        objective.add(th.Difference(poses[0], th.SE3(tensor=anchor), th.ScaleCostWeight(3.0)))
    options = {"max_iterations": 4, "abs_err_tolerance": 0, "rel_err_tolerance": 0, **options}
    inputs = {"poses": start, "measured": measured.clone().requires_grad_(), "weight": weight.clone().requires_grad_()}
    return th.TheseusLayer(optimizer(objective, **options)), inputs


def train(layer, inputs, order=1, **options):
    poses = layer(inputs, options)[0]["poses"]
    leaves = [x for x in inputs.values() if x.requires_grad]
    loss = lie.se3.between(poses[:, 1:], poses[:, :1]).sin().sum()
    gradients = torch.autograd.grad(loss, leaves, create_graph=order > 1)
    if order > 1:
        gradients += torch.autograd.grad(gradients[1].square().sum(), leaves)
    assert all(g.abs().max() > 1e-4 and g.device == poses.device == inputs["poses"].device for g in gradients)
    return [x.detach().cpu() for x in (poses, *gradients)]


def check(kernels, step, tolerance=1e-8):
    expected = step(torch.device("cpu"))
    with kernels(1) as device:
        actual = step(device)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    with kernels(2) as device:
        assert all(map(torch.equal, step(device), actual))


@pytest.mark.parametrize("optimizer", [th.GaussNewton, th.LevenbergMarquardt])
@pytest.mark.parametrize("mode", MODES)
def test_every_backward_mode(kernels, optimizer, mode):
    def step(device):
        layer, inputs = pose_graph(device, optimizer=optimizer)
        if mode == "first_order":  # It reaches only the starting values.
            inputs = {"poses": inputs["poses"].clone().requires_grad_()}
        return train(layer, inputs, backward_mode=mode, **MODES[mode])

    check(kernels, step)


@pytest.mark.parametrize("mode", ["unroll", "implicit"])
def test_second_derivatives(kernels, mode):
    check(kernels, lambda device: train(*pose_graph(device, max_iterations=2), order=2, backward_mode=mode))


def test_float32(kernels):
    def step(device):
        problem = pose_graph(device, torch.float32, th.GaussNewton, linear_solver_cls=th.BlockCholeskySolver)
        return train(*problem, backward_mode="implicit")

    check(kernels, step, 2e-3)


def test_a_free_gauge(kernels):
    check(kernels, lambda device: train(*pose_graph(device, anchored=False), backward_mode="implicit"), 1e-6)


def test_a_failing_element(kernels):
    def step(device):
        layer, inputs = pose_graph(device)
        inputs["poses"] = inputs["poses"].clone()
        inputs["poses"][1, 3, 0, 3] = torch.nan
        with pytest.warns(RuntimeWarning):
            values, info = layer(inputs)
        assert info.status[1] == th.NonlinearOptimizerStatus.FAIL != info.status[0]
        healthy = values["poses"][0]
        return [healthy.detach().cpu(), torch.autograd.grad(healthy.sum(), inputs["weight"])[0].cpu()]

    check(kernels, step)


@pytest.mark.parametrize("solver", [th.BlockCholeskySolver, th.BaspachoSparseSolver, th.LUCudaSparseSolver])
def test_named_solvers(kernels, solver):
    arguments = {th.BaspachoSparseSolver: {"dev": "cuda"}, th.LUCudaSparseSolver: {"num_solver_contexts": 4}}
    options = {"linear_solver_cls": solver, "linear_solver_kwargs": arguments.get(solver), "max_iterations": 1}
    check(kernels, lambda device: train(*pose_graph(device, **options)))


@pytest.mark.cuda
def test_both_spellings_of_the_device(gpu):
    layer, inputs = pose_graph("cuda")
    expected = train(layer, inputs)
    assert all(map(torch.equal, train(layer.to("cuda:0"), inputs), expected))


def test_constraints_and_bounds(kernels):
    """The bound is active, so the subproblem goes through all its methods."""

    def step(device):
        x = th.Array(th.Vector, torch.full((2, 5, 2), 0.5, dtype=torch.float64, device=device), "x")
        goal = torch.linspace(-1, 3, 20, dtype=torch.float64).view(2, 5, 2).to(device).requires_grad_()
        objective = th.Objective(dtype=torch.float64).to(device)
        objective.add(th.Difference(x, th.Array(th.Vector, goal), th.ScaleCostWeight(1.0)))

        def apart(optim_vars, aux_vars):
            return (optim_vars[0].tensor - optim_vars[1].tensor).square().sum(1, keepdim=True) - 0.04

        objective.add_constraint(th.AutoDiffCostFunction([x[:-1], x[1:]], apart, 1, name="apart"), "<=")
        objective.set_bounds(x, upper=[2.0, 2.2])
        out, info = th.TheseusLayer(th.GaussNewton(objective))()
        assert info.differentiable.all() and (out["x"] == 2).any()
        results = (
            out["x"],
            torch.autograd.grad(out["x"].sin().sum(), goal)[0],
            info.multipliers["apart"],
            info.iterations,
        )
        return [result.detach().cpu() for result in results]

    check(kernels, step)
