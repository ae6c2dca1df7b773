"""Constructors, checks, conversions and what is particular to each class."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import solver.geometry as th
from solver.global_params import _params, set_global_params
from tests.geometry.examples import F64, MATRIX_GROUPS, Positive, draw, normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("batch", [1, 4])
def test_coordinates(batch):
    rows = normal(batch, 8)
    rows[:, 3], rows[:, 7] = rows[:, 3].abs(), rows[:, 7].exp()
    unit = torch.cat([rows[:, :3], rows[:, 3:7] / rows[:, 3:7].norm(dim=1, keepdim=True), rows[:, 7:]], 1)
    rotation = torch.from_numpy(Rotation.from_quat(rows[:, [4, 5, 6, 3]].numpy()).as_matrix())
    pose, similarity = th.SE3(rows[:, :7]), th.Sim3(rows)
    for x in (
        th.SO3(rows[:, 3:7]),
        th.SO3.unit_quaternion_to_SO3(unit[:, 3:7]),
        pose.rotation(),
        similarity.rotation(),
    ):
        assert_close(x.tensor, rotation)
    assert_close(pose.to_x_y_z_quaternion(), unit[:, :7])
    assert_close(similarity.to_x_y_z_quaternion_scale(), unit)
    assert torch.autograd.gradcheck(lambda q: th.SE3(q).tensor, rows[:, :7].clone().requires_grad_())

    planar = th.SE2(rows[:, :3])
    assert_close(planar.translation.tensor, rows[:, :2])
    assert_close(planar.rotation.to_cos_sin(), (rows[:, 2].cos(), rows[:, 2].sin()))
    assert_close(th.SO2(rows[:, 2]).theta(), rows[:, 2:3])
    for x, parts in [(pose, (pose.rotation(), pose.translation())), (planar, (planar.rotation, planar.xy()))]:
        new = type(x)(dtype=F64)
        new.update_from_rot_and_trans(*parts)
        assert_close(new.tensor, x.tensor)


@pytest.mark.parametrize("cls", MATRIX_GROUPS)
@pytest.mark.parametrize("batch", [2, 40])
def test_the_check_admits_rounded_data_and_repairs_the_rest(cls, batch):
    good = draw(cls, batch).tensor
    for tensor in (good, good.float(), good.float().double(), good.round(decimals=6)):
        assert cls(tensor=tensor, strict_checks=True).tensor is tensor
    bad = good.clone()
    bad[-1] += 0.01 * normal(*bad.shape[1:])
    with pytest.raises(ValueError, match="'x' is not a valid"):
        cls(tensor=bad, name="x", strict_checks=True)
    with pytest.warns(UserWarning, match="normalized") as caught:
        repaired = cls(tensor=bad).tensor
    assert caught[0].filename == __file__
    assert cls._check_tensor_impl(repaired) and (repaired - bad).norm() <= (good - bad).norm()
    assert cls(tensor=bad, disable_checks=True).tensor is bad
    with th.no_lie_group_check(silent=True):
        assert cls(tensor=bad, strict_checks=True).tensor is bad


def test_switches_nest_and_belong_to_one_thread():
    bad = torch.tensor([[2.0, 0.0]])
    with th.no_lie_group_check(), ThreadPoolExecutor(1) as pool:
        with th.set_lie_group_check_enabled(True, silence_internal_warnings=True):
            assert th.SO2(tensor=bad)[0, 0] == 1
        with pytest.warns(RuntimeWarning, match="silent=True"):
            assert th.SO2(tensor=bad)[0, 0] == 2
        assert isinstance(pool.submit(th.SO2, tensor=bad, strict_checks=True).exception(), ValueError)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: th.Vector(), "exactly one"),
        (lambda: th.Vector(torch.ones(1, 2)), "tensor="),
        (lambda: th.Vector(2, dtype=torch.float16), "float32 or float64"),
        (lambda: th.Point2(torch.ones(1, 3)), r"\(B, 2\)"),
        (lambda: th.SE3(tensor=torch.eye(4)[None]), r"\(B, 3, 4\)"),
        (lambda: th.SO2(torch.ones(1), torch.ones(1, 2)), "not both"),
        (lambda: th.SO3(torch.zeros(4)), "is zero"),
        (lambda: th.SO3(tensor=-torch.eye(3)[None], strict_checks=True), "not a valid"),
        (lambda: th.Sim3(torch.tensor([0, 0, 0, 1.0, 0, 0, 0, -1])), "positive"),
        (lambda: Positive(tensor=-torch.ones(1, 2), strict_checks=True), "not a valid"),
        (lambda: th.SE3().compose(th.Sim3()), "same class"),
        (lambda: th.Vector(1) + th.Vector(3), "same class and dof"),
        (lambda: th.SE3.rand(2).local(th.SE3.rand(3)), "batch sizes 2 and 3"),
        (lambda: th.Vector(3).retract(torch.ones(1, 1)), r"\(B, 3\)"),
        (lambda: th.SO3().rotate(th.Point2()), "Point3"),
        (lambda: th.SO3().project(torch.ones(1, 3)), "last axes"),
        (lambda: th.Vector(2) * 2.0, "Vector or a tensor"),
        (lambda: th.Vector(2) @ torch.ones(2, 2), "3-D"),
        (lambda: th.SE3.rand(2, 6), "batch size alone"),
        (lambda: th.ManifoldGaussian([th.Point2()], torch.ones(1, 2, 2).triu()), "symmetric"),
        (lambda: th.ManifoldGaussian([th.Point2()], torch.eye(3)[None]), r"\(B, 2, 2\)"),
        (lambda: th.local_gaussian(th.SE2(), th.ManifoldGaussian([th.SO3()])), "same class"),
        (lambda: set_global_params({"fast_local_jacobians": True}), "fast_approx_local_jacobians"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_vector_arithmetic():
    s, t, matrix = normal(1, 3), normal(2, 3, seed=1), normal(2, 3, 4)
    a, b = th.Point3(s), th.Vector(tensor=t)
    for got, expected in [(a + b, s + t), (a - b, s - t), (-a, -s), (t * a, s * t), (a / b, s / t), (a.abs(), s.abs())]:
        assert type(got) is th.Point3 and got.name != a.name
        assert_close(got.tensor, expected)
    assert_close((a @ matrix, matrix.mT @ a), (s[0] @ matrix,) * 2)
    assert_close((a.dot(b), a.outer(b), a.z()), (t @ s[0], s.mT * t[:, None], s[:, 2]))
    assert_close(a.cat([b]).tensor, torch.cat([s.expand(2, 3), t], 1))


def test_random_rotations_are_uniform_and_seeded():
    x, y = (th.rand_se3(20_000, generator=torch.Generator().manual_seed(0), requires_grad=True) for _ in range(2))
    assert torch.equal(x.tensor, y.tensor) and x.tensor.is_leaf and x.tensor.requires_grad
    assert x[..., :3].mean(0).abs().max() < 0.02
    assert abs(x.rotation().log_map().norm(dim=1).mean() - (math.pi / 2 + 2 / math.pi)) < 0.02


@pytest.mark.parametrize("optimizer_class", [torch.optim.SGD, torch.optim.Adam])
@pytest.mark.parametrize("cls", [th.SO2, th.SE3])
def test_torch_optimizers_move_along_the_manifold(cls, optimizer_class):
    target = draw(cls, 2)
    x = th.LieGroupTensor(target.retract(0.2 * normal(2, target.dof()))).requires_grad_()
    optimizer = optimizer_class([x], lr=0.1 if optimizer_class is torch.optim.SGD else 0.02)
    start = (x - target.tensor).norm()
    for _ in range(100):
        optimizer.zero_grad()
        (cls(tensor=x, strict_checks=True).tensor - target.tensor).square().sum().backward()
        with th.enable_lie_tangent():
            optimizer.step()
    assert (x - target.tensor).norm() < start / 10
    for new in (copy.deepcopy(x), pickle.loads(pickle.dumps(x))):
        assert new.group_cls is cls and new.requires_grad and torch.equal(new, x)
        assert_close(new.requires_grad_(False).add_(1.0), x + 1)


def test_gaussian_copy_and_update():
    gaussian = th.ManifoldGaussian([th.SE2.rand(2), th.Point2()], name="g")
    assert_close(gaussian.precision, torch.eye(5).expand(2, 5, 5))
    new = pickle.loads(pickle.dumps(gaussian.copy()))
    new.to(F64)
    new.update([th.SE2(dtype=F64), th.Point2(torch.ones(2, dtype=F64))], 2 * new.precision)
    assert new.name == "g_copy" and new.mean[1].x() == 1 and gaussian.mean[1].x() == 0
    with pytest.raises(ValueError, match="cannot update"):
        gaussian.update([th.SE2(), th.SO2()], gaussian.precision)


def test_global_params(monkeypatch):
    monkeypatch.setattr(_params, "so2_matrix_eps_float32", _params.so2_matrix_eps_float32)
    set_global_params({"so2_matrix_eps_float32": 0.5, "se2_near_zero_eps_float32": 0.1})
    assert th.SO2(tensor=torch.tensor([[1.1, 0.0]]), strict_checks=True)[0, 0] > 1


def test_the_manual_runs():
    text = (Path(__file__).parents[2] / "docs" / "geometry.md").read_text(encoding="utf-8")
    blocks = [block.partition("```")[0] for block in text.split("```python\n")[1:]]
    assert blocks
    exec("\n".join(blocks), {"__name__": "manual"})
