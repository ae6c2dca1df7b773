import pytest
import torch

import solver as th
from solver.lie import se3
from tests.problems import F64

INTRINSICS = torch.tensor([[500.0, 480, 320, 240]], dtype=F64)
CAMERA = torch.tensor([[500.0, 0, 320], [0, 480, 240], [0, 0, 1]], dtype=F64)


def seen(pose, homogeneous):
    """By the camera's 3 x 4 matrix."""
    image = (CAMERA @ pose @ homogeneous[:, :, None])[:, :, 0]
    return image[:, :2] / image[:, 2:], image[:, 2:]


def test_both_costs_project_as_a_camera_matrix_does():
    torch.manual_seed(0)
    host, target = (se3.exp(0.2 * torch.randn(6, 6, dtype=F64)) for _ in range(2))
    points = torch.cat([torch.randn(6, 3, dtype=F64) + torch.tensor([0, 0, 6]), torch.ones(6, 1)], 1)
    offset, lens = torch.randn(6, 2, dtype=F64), th.Variable(INTRINSICS)
    pixel = th.Variable(seen(target, points)[0] - offset)
    known = th.eb.KnownPointReprojection(th.SE3(tensor=target), th.Variable(points[:, :3]), pixel, lens)
    torch.testing.assert_close(known.error(), offset)

    points[:2, 3] = 0  # At infinity.
    (first, depth), second = seen(host, points), seen(target, points)[0]
    unknowns = th.SE3(tensor=host), th.SE3(tensor=target), th.Vector(tensor=points[:, 3:] / depth)
    cost = th.eb.InverseDepthReprojection(*unknowns, th.Variable(first), th.Variable(second - offset), lens)
    torch.testing.assert_close(cost.error(), offset)


def test_data_may_be_plain_numbers_and_a_wrong_size_is_named():
    cost = th.eb.KnownPointReprojection(th.SE3(), [1.0, 2, 4], torch.tensor([440.0, 480]), INTRINSICS.float())
    assert cost.error().tolist() == [[5, 0]]
    with pytest.raises(ValueError, match=r"pixel.*\(B, 2\)"):
        th.eb.KnownPointReprojection(th.SE3(), [1.0, 2, 4], th.Point3(), INTRINSICS.float())
