"""One suite for every group: values and derivatives against `torch.matrix_exp` in float64, at the hard angles."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from solver.lie import se2, se3, sim3, so2, so3

F64 = torch.float64
ROTATION = {so2: slice(0, 1), se2: slice(2, 3), so3: slice(0, 3), se3: slice(3, 6), sim3: slice(3, 6)}
SWITCHES = [math.sqrt(0.1), 1.0, math.asin(math.sqrt(0.004)), math.asin(math.sqrt(0.125)), math.pi / 2, 2 * math.pi / 3]
ANGLES = [0, 1e-30, 1e-12, 1e-6, 1e-3, 0.02, 0.2, 0.7, 2.5, 3.0, math.pi - 1e-3, math.pi - 1e-7, math.pi]
ANGLES += [angle * side for angle in SWITCHES for side in (0.999, 1.0, 1.001)]
# For the value, the first derivative and the second.
TOLERANCES = {torch.float32: (3e-6, 2e-5, 2e-4), F64: (3e-14, 5e-13, 2e-11)}

groups = pytest.mark.parametrize("lie", ROTATION, ids=lambda lie: lie.__name__.rpartition(".")[2])
dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=F64, generator=torch.Generator().manual_seed(seed))


def hard_tangents(lie, dtype, angles=ANGLES):
    """Each angle about ± each coordinate axis and random axes; for Sim3, with log-scales across its own switches."""
    size = len(range(lie.DOF)[ROTATION[lie]])
    axes = torch.cat([torch.eye(size, dtype=F64), -torch.eye(size, dtype=F64), normal(11 - 2 * size, size)])
    omega = torch.tensor(angles, dtype=F64)[:, None, None] * axes / axes.norm(dim=1, keepdim=True)
    tangent = normal(len(angles), 11, lie.DOF)
    tangent[..., ROTATION[lie]] = omega
    if lie is sim3:
        tangent[..., 6] = torch.tensor([0, 1e-20, -1e-6, 0.01, 0.316, -0.317, 0.7, 0.999, -1.001, 1.001, -1.3])
    return tangent.flatten(0, 1).to(dtype)


def reference_exp(lie, tangent):
    # The shift keeps matrix_exp off its low-degree approximations, which are less accurate for tiny matrices.
    algebra = lie.hat(tangent.double())
    return torch.matrix_exp(algebra + torch.eye(algebra.shape[-1])) / math.e


def reference_jacobian(lie, tangent):
    """Jr = Σ (−ad)ᵏ/(k + 1)!, a corner of the exponential of a block matrix."""
    eye = torch.eye(lie.DOF, dtype=F64)
    algebra, basis = lie.hat(tangent.double())[:, None], lie.hat(eye)
    ad = lie.vee(algebra @ basis - basis @ algebra).mT
    top = torch.cat([-ad, eye.expand_as(ad)], -1)
    return torch.matrix_exp(torch.cat([top, torch.zeros_like(top)], -2))[:, : lie.DOF, lie.DOF :]


def derivatives(function, point, order=2):
    """The value, then reverse-mode derivatives of each order along fixed random directions."""
    point = point.clone().requires_grad_()
    results = [function(point)]
    for seed in range(order):
        direction = normal(*results[-1].shape, seed=seed + 1).float().to(results[-1].dtype)
        results.append(
            torch.autograd.grad((results[-1] * direction).sum() + 0 * point.pow(5).sum(), point, create_graph=True)[0]
        )
    return [result.detach().double() for result in results]


def assert_same_derivatives(function, reference, point):
    for got, expected, tolerance in zip(
        derivatives(function, point), derivatives(reference, point.double()), TOLERANCES[point.dtype]
    ):
        error = (got - expected).flatten(1).abs().amax(1) / (1 + expected.flatten(1).abs().amax(1))
        assert error.max() < tolerance


@groups
@dtypes
def test_exp(lie, dtype):
    tangent = hard_tangents(lie, dtype, [*ANGLES, 2 * math.pi, 7.0])
    assert_same_derivatives(lambda v: lie.to_matrix(lie.exp(v)), lambda v: reference_exp(lie, v), tangent)


@groups
@dtypes
def test_log(lie, dtype):
    """Stated as Exp(Log y) = y around each x, which holds on either branch at a half turn."""
    tangent = hard_tangents(lie, F64)
    x = lie.exp(tangent)
    assert_same_derivatives(
        lambda delta: reference_exp(lie, lie.log(lie.compose(x.to(dtype), lie.exp(delta)))),
        lambda delta: reference_exp(lie, tangent) @ reference_exp(lie, delta),
        torch.zeros_like(tangent, dtype=dtype),
    )
    assert lie.log(x.to(dtype))[:, ROTATION[lie]].norm(dim=1).max() < math.pi + 1e-6


@groups
@dtypes
def test_right_jacobian_and_inverse(lie, dtype):
    tangent = hard_tangents(lie, dtype)
    assert_same_derivatives(lie.right_jacobian, lambda v: reference_jacobian(lie, v), tangent)
    assert_same_derivatives(lie.right_jacobian_inverse, lambda v: reference_jacobian(lie, v).inverse(), tangent)


@groups
@dtypes
def test_third_derivatives_at_the_identity(lie, dtype):
    zero = torch.zeros(8, lie.DOF, dtype=dtype)
    for function, reference in [
        (lambda v: lie.to_matrix(lie.exp(v)), lambda v: reference_exp(lie, v)),
        (lambda v: lie.log(lie.exp(v)), lambda v: v),
    ]:
        got, expected = derivatives(function, zero, 3)[3], derivatives(reference, zero.double(), 3)[3]
        torch.testing.assert_close(got, expected, rtol=0, atol=TOLERANCES[dtype][1])


@groups
@dtypes
def test_tiny_rotations_keep_their_relative_accuracy(lie, dtype):
    tangent = hard_tangents(lie, dtype, [1e-25, 1e-12, 1e-5])
    got = lie.log(lie.exp(tangent))[:, ROTATION[lie]]
    torch.testing.assert_close(got, tangent[:, ROTATION[lie]], rtol=TOLERANCES[dtype][0], atol=0)


@groups
def test_huge_angles_stay_finite(lie):
    tangent = hard_tangents(lie, torch.float32, [1e3, 1e6]).requires_grad_()
    x = lie.exp(tangent)
    assert torch.autograd.grad(x.sum(), tangent)[0].isfinite().all()
    torch.testing.assert_close(lie.normalize(x), x, rtol=1e-5, atol=1e-5)


@dtypes
def test_quaternions(dtype):
    tangent = hard_tangents(so3, F64)
    x = so3.exp(tangent).to(dtype)
    assert_same_derivatives(
        lambda delta: so3.from_quaternion(so3.to_quaternion(x @ so3.exp(delta))),
        lambda delta: reference_exp(so3, tangent) @ reference_exp(so3, delta),
        torch.zeros_like(tangent, dtype=dtype),
    )
    half = tangent.norm(dim=1, keepdim=True) / 2
    expected = torch.cat([half.cos(), tangent * torch.sinc(half / math.pi) / 2], 1).to(dtype)
    quaternion = so3.to_quaternion(x)
    assert (quaternion[:, 0] >= 0).all()
    torch.testing.assert_close(quaternion * (quaternion * expected).sum(1, keepdim=True).sign(), expected)


@dtypes
def test_exact_half_turns(dtype):
    x = (2 * torch.diag_embed(torch.eye(3)) - torch.eye(3)).to(dtype)
    torch.testing.assert_close(so3.log(x).abs(), math.pi * torch.eye(3, dtype=dtype))
    jacobian = torch.autograd.functional.jacobian(lambda d: so3.log(x @ so3.exp(d)), torch.zeros(3, dtype=dtype))
    torch.testing.assert_close(jacobian, reference_jacobian(so3, so3.log(x)).inverse().to(dtype))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**31), size=st.floats(1e-3, 1e3))
def test_normalize_finds_the_nearest_rotation(seed, size):
    matrix = size * normal(16, 3, 3, seed=seed)
    u, _, vh = torch.linalg.svd(matrix)
    u[..., 2] *= torch.det(u @ vh)[:, None]
    torch.testing.assert_close(so3.normalize(matrix), u @ vh, rtol=0, atol=1e-9)


@groups
def test_normalize_is_smooth_on_the_group_and_defined_at_zero(lie):
    x = lie.exp(torch.cat([normal(1, lie.DOF), torch.zeros(1, lie.DOF)])).requires_grad_()
    assert torch.autograd.gradcheck(lie.normalize, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(lie.normalize, x, fast_mode=True)
    torch.testing.assert_close(lie.normalize(torch.zeros(2, *lie.SHAPE)), lie.identity(2))


@groups
def test_leading_axes_broadcast_and_map(lie):
    def everything(u, v, point):
        a, b = lie.exp(u), lie.exp(v)
        x = lie.between(a, lie.compose(lie.inverse(a), b))
        tangent = lie.log(x)
        return (
            *(x, tangent, lie.act(a, point), lie.act_inverse(a, point), lie.project(a, b), lie.adjoint(x)),
            *(lie.right_jacobian(tangent), lie.right_jacobian_inverse(tangent), lie.normalize(x), lie.to_matrix(x)),
            *(lie.vee(lie.hat(tangent)), lie.point_jacobian(lie.act(x, point))),
        )

    u, v, point = normal(3, lie.DOF), normal(4, lie.DOF, seed=1), normal(4, lie.DIM, seed=2)
    mapped = torch.vmap(torch.vmap(everything, (None, 0, 0)), (0, None, None))(u, v, point)
    torch.testing.assert_close(everything(u[:, None], v, point), mapped)
