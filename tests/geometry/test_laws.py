"""The manifold and group laws, and every Jacobian against finite differences, on every class."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import solver.geometry as th
from tests.geometry.examples import F64, GROUPS, MANIFOLDS, MATRIX_GROUPS, Affine, draw, finite_differences, normal

quick = settings(max_examples=6, deadline=None, derandomize=True)
seeds = st.integers(0, 2**31)
batches = pytest.mark.parametrize("sizes", [(3, 3), (1, 3), (3, 1)])


def assert_jacobians(function, *arguments):
    jacobians = []
    function(*arguments, jacobians)
    assert_close(jacobians, finite_differences(function, *arguments), rtol=1e-6, atol=1e-7)
    with pytest.raises(ValueError, match="empty list"):
        function(*arguments, jacobians)


@pytest.mark.parametrize("cls", MANIFOLDS)
@quick
@given(seed=seeds)
def test_manifold_laws(cls, seed):
    a, b = draw(cls, 1, seed), draw(cls, 3, seed + 1)
    delta = normal(3, a.dof(), seed=seed + 2).clamp(-1.5, 1.5)
    assert_close(a.retract(0 * delta[:1]).tensor, a.tensor)
    assert_close(a.local(a.retract(delta)), delta)
    assert_close(th.retract(a, th.local(a, b)).tensor, b.tensor)
    assert type(a.retract(delta)) is cls
    assert cls._check_tensor_impl(b.tensor)


@pytest.mark.parametrize("cls", GROUPS)
@quick
@given(seed=seeds)
def test_group_laws(cls, seed):
    a, b, c = draw(cls, 1, seed), draw(cls, 3, seed + 1), draw(cls, 3, seed + 2)
    delta = normal(3, a.dof(), seed=seed)
    assert_close(a.compose(b).compose(c).tensor, a.compose(b.compose(c)).tensor)
    assert_close(b.compose(b.inverse()).log_map(), torch.zeros_like(delta))
    assert_close(a.between(b).tensor, a.inverse().compose(b).tensor)
    assert_close(cls.exp_map(b.log_map()).tensor, b.tensor)
    assert_close(b.retract(delta).tensor, cls.exp_map((th.adjoint(b) @ delta[..., None])[..., 0]).compose(b).tensor)
    if cls in MATRIX_GROUPS:
        assert_close(a.compose(b).to_matrix(), a.to_matrix() @ b.to_matrix())
        assert_close(cls.exp_map(delta).to_matrix(), torch.matrix_exp(cls.hat(delta)))
        assert_close(cls.vee(cls.hat(delta)), delta)


@pytest.mark.parametrize("cls", MANIFOLDS)
@batches
def test_binary_jacobians(cls, sizes):
    for function in [th.local, th.compose, th.between] if cls in GROUPS else [th.local]:
        assert_jacobians(function, draw(cls, sizes[0]), draw(cls, sizes[1], seed=1))


@pytest.mark.parametrize("cls", GROUPS)
def test_unary_jacobians(cls):
    x = draw(cls, 3)
    for function in [th.inverse, th.log_map, *([th.SE2.xy, th.SE2.theta] if cls is th.SE2 else [])]:
        assert_jacobians(function, x)
    exp = (lambda v, out: th.exp_map(x, v, out)) if cls is Affine else cls.exp_map
    assert_jacobians(lambda v, out=None: exp(v.tensor, out), th.Vector(tensor=x.log_map()))


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_derived_jacobians_need_no_autograd_context(context):
    expected = finite_differences(th.local, draw(Affine, 2), draw(Affine, 2, seed=1))
    with context():
        jacobians = []
        draw(Affine, 2).local(draw(Affine, 2, seed=1), jacobians)
    assert_close(jacobians, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("cls", MANIFOLDS)
@pytest.mark.parametrize("batch", [1, 3])
def test_project(cls, batch):
    x = draw(cls, batch)
    gradient = normal(3, 5, 2, *x.shape[1:])
    (expected,) = finite_differences(lambda y: (gradient * y.tensor[:, None, None]).flatten(3).sum(3), x)
    assert_close(x.project(gradient, is_sparse=True), expected)
    assert_close(x.project(gradient.movedim(0, 2)), expected.movedim(0, 2))


def actions(cls):
    return (cls.rotate, cls.unrotate) if hasattr(cls, "rotate") else (cls.transform_from, cls.transform_to)


@pytest.mark.parametrize("cls", MATRIX_GROUPS)
@batches
def test_points_and_clouds(cls, sizes):
    point_class, dim = (th.Point2, 2) if cls in (th.SO2, th.SE2) else (th.Point3, 3)
    x, cloud = draw(cls, sizes[0]), normal(sizes[1], 5, dim)
    forward, backward = actions(cls)
    matrix = x.to_matrix()[:, :dim]
    assert_close(forward(x, cloud), cloud @ matrix[..., :dim].mT + matrix[..., dim:].sum(-1)[:, None])
    assert_close(backward(x, forward(x, cloud)), cloud.expand(3, 5, dim))
    for action in (forward, backward):
        assert_jacobians(action, x, point_class(cloud[:, 2]))
        one, many = [], []
        point = action(x, cloud[:, 2], one)
        assert type(point) is point_class
        assert_close(action(x, cloud, many)[:, 2], point.tensor)
        assert_close([jacobian[:, 2] for jacobian in many], one)


@pytest.mark.parametrize("cls", MATRIX_GROUPS)
def test_methods_run_under_vmap(cls):
    def residual(a, b):
        return cls(tensor=a[None]).local(cls(tensor=b[None]))[0]

    a, b = draw(cls, 3), draw(cls, 3, seed=1)
    assert_close(torch.vmap(residual)(a.tensor, b.tensor), a.local(b))


@pytest.mark.parametrize("cls", GROUPS)
def test_gaussians_go_to_the_tangent_space_and_back(cls):
    x, mean = draw(cls, 1), draw(cls, 3, seed=1)
    root = normal(3, x.dof(), x.dof())
    gaussian = th.ManifoldGaussian([mean], root @ root.mT + torch.eye(x.dof(), dtype=F64))
    tangent, precision = th.local_gaussian(x, gaussian)
    (jacobian,) = finite_differences(lambda v: x.retract(v.tensor), th.Vector(tensor=tangent))
    assert_close(precision, jacobian.mT @ gaussian.precision @ jacobian, rtol=1e-6, atol=1e-7)
    assert_close(th.local_gaussian(x, gaussian, return_mean=False)[0], (precision @ tangent[..., None])[..., 0])
    back = th.retract_gaussian(x, tangent, precision)
    assert_close((back.mean[0].tensor, back.precision), (mean.tensor, gaussian.precision))
