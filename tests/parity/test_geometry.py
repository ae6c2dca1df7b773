import pytest
import torch

from tests.parity.programs import DOF, GROUPS, agree, element, gradients, outcome, random

ROTATING = ["SO2", "SE2", "SO3", "SE3"]


def with_jacobians(function, *operands):
    jacobians = []
    return function(*operands, jacobians), jacobians


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 1e-4)])
def test_operations_and_their_jacobians(group, dtype, tolerance):
    def program(th):
        a, b, v = random(th, group), random(th, group), torch.randn(3, DOF[group])
        return {
            "exp": with_jacobians(a.exp_map, v),
            **{name: with_jacobians(getattr(a, name)) for name in ("log_map", "inverse")},
            **{name: with_jacobians(getattr(a, name), b) for name in ("compose", "between", "local")},
            "free": [with_jacobians(f, a, b) for f in (th.compose, th.between, th.local)],
            "more": [th.inverse(a), th.log_map(a), th.exp_map(a, v), th.retract(a, v), th.adjoint(a)],
            "matrix": [a.to_matrix(), a.dof(), a.numel()],
            "project": a.project(torch.randn(5, *a.shape)),
            "project sparse": a.project(torch.randn(3, 5, *a.shape[1:]), is_sparse=True),
            "normalize": a.normalize(a.tensor + 0.1 * torch.randn(a.shape)),
        }

    agree(program, tolerance, dtype)


@pytest.mark.parametrize("group", GROUPS)
def test_gradients_with_respect_to_tangents(group):
    def program(th):
        u, v = (torch.randn(3, DOF[group], requires_grad=True) for _ in range(2))
        a, b = element(th, group, u / 2), element(th, group, v / 2)
        tangent, jacobians = with_jacobians(a.local, b)
        return gradients([tangent, *jacobians, a.compose(b.inverse()).tensor, a.adjoint()], [u, v])

    agree(program)


@pytest.mark.parametrize("group", ROTATING)
def test_actions_on_points(group):
    def program(th):
        x, point = random(th, group), random(th, f"Point{group[2]}")
        names = ("rotate", "unrotate") if group[1] == "O" else ("transform_from", "transform_to")
        hat = x.hat(torch.randn(3, DOF[group]))
        return [with_jacobians(getattr(x, name), p) for name in names for p in (point, point.tensor)], hat, x.vee(hat)

    agree(program)


def test_constructors_and_conversions():
    def program(th):
        so2, se2 = th.SO2(torch.randn(3)), th.SE2(torch.randn(3, 3))
        so3, se3 = th.SO3(torch.randn(3, 4)), th.SE3(torch.randn(3, 7))
        results = {
            "identities": [getattr(th, group)() for group in GROUPS[1:]] + [th.Vector(3)],
            "SO2": [so2.copy(), so2.theta(), so2.to_cos_sin()],
            "SE2": [se2.copy(), se2.rotation, se2.translation, with_jacobians(se2.theta), with_jacobians(se2.xy)],
            "SO3": [so3.copy(), so3.to_quaternion(), th.SO3.unit_quaternion_to_SO3(so3.to_quaternion())],
            "SE3": [se3.copy(), se3.rotation(), se3.translation(), se3.to_x_y_z_quaternion()],
        }
        so2.update_from_angle(torch.randn(3, 1))
        se2.update_from_rot_and_trans(so2, random(th, "Point2"))
        so3.update_from_unit_quaternion(random(th, "SO3").to_quaternion())
        se3.update_from_rot_and_trans(so3, random(th, "Point3"))
        return results, so2, se2, so3, se3

    agree(program)


@pytest.mark.parametrize("group", ["Vector", "Point2", "Point3"])
def test_vector_arithmetic(group):
    def program(th):
        a, b, matrix = random(th, group), random(th, group), torch.randn(3, DOF[group], DOF[group])
        products = [a * b, a / b, a * b.tensor, a @ matrix, matrix @ a, a.dot(b), a.inner(b), a.outer(b)]
        return a + b, a - b, -a, a.abs(), products, a.norm(), a.norm(dim=1), a.cat((b, a)), a.allclose(b)

    agree(program)


@pytest.mark.parametrize("group", GROUPS)
def test_gaussians(group):
    def program(th):
        x, mean, root = random(th, group), random(th, group), torch.randn(3, DOF[group], DOF[group])
        gaussian = th.ManifoldGaussian([mean], root @ root.mT + root.mT @ root)
        local = th.local_gaussian(x, gaussian)
        back = th.retract_gaussian(x, local[0], (local[1] + local[1].mT) / 2)
        return gaussian.dof, local, th.local_gaussian(x, gaussian, False), back.mean, back.precision

    agree(program)


@pytest.mark.parametrize("group", ROTATING)
def test_descent_on_a_lie_group_tensor(group):
    def program(th):
        x, target = random(th, group), random(th, group)
        x.tensor = th.LieGroupTensor(x).requires_grad_()
        optimiser = torch.optim.SGD([x.tensor], lr=0.1)
        for _ in range(2):
            optimiser.zero_grad()
            (x.tensor - target.tensor).square().sum().backward()
            with th.enable_lie_tangent():
                optimiser.step()
        return torch.tensor(x.tensor.tolist())

    agree(program)


MISUSES = {
    "integers": lambda th: th.Vector(tensor=torch.zeros(1, 2, dtype=torch.int64)),
    "no size": lambda th: th.Vector(),
    "two values": lambda th: th.SO2(torch.zeros(1), tensor=torch.eye(1, 2)),
    "storage": lambda th: th.SE3(tensor=torch.zeros(1, 4, 4)),
    "off the manifold": lambda th: th.SO2(tensor=torch.ones(1, 2)),
    "off the manifold, strictly": lambda th: th.SE2(tensor=torch.ones(1, 4), strict_checks=True),
    "used list": lambda th: th.SO3().log_map([torch.zeros(1)]),
    "update shape": lambda th: th.Vector(2).update(torch.zeros(1, 3)),
    "update dtype": lambda th: th.Vector(2).update(torch.zeros(1, 2, dtype=torch.float32)),
    "point": lambda th: th.SO3().rotate(torch.zeros(1, 2)),
    "size": lambda th: th.SE2.rand(2, 3),
    "unknown parameter": lambda th: th.set_global_params({"nothing": 1}),
    "asymmetric precision": lambda th: th.ManifoldGaussian([th.Point2()], torch.ones(1, 2, 2).triu()),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_misuse(misuse):
    agree(lambda th: outcome(lambda: MISUSES[misuse](th)))
