"""TUM and KITTI trajectories."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import solver as th

F64 = torch.float64
# A quarter turn about z, at (1, 2, 3).
POSE = torch.tensor([[0.0, -1, 0, 1], [1, 0, 0, 2], [0, 0, 1, 3]], dtype=F64)
TUM = "# timestamp tx ty tz qx qy qz qw\r\n1403715273.262143 1 2 3 0 0 0.7071 0.7071\r\n\r\n"
KITTI = "0 -1.0e+00 0 1 1 0 0 2 0 0 1 3\n"


@pytest.mark.parametrize(
    ("text", "time"),
    [
        (TUM, [1403715273.262143]),
        ("# from EuRoC (qw qx qy qz)\n" + TUM, [1403715273.262143]),
        ("# image size w x h: 640 x 480\n1 1 2 3 0 0 0.7071 0.7071\n", [1]),
        (KITTI, None),
    ],
)
def test_reading_and_writing_follow_the_formats(tmp_path, text, time):
    (path := tmp_path / "poses.txt").write_text(text)
    poses, times = th.io.read_trajectory(path)
    assert_close(poses.tensor[0, 0], POSE)
    assert (None if times is None else times.tolist()) == time
    expected = np.loadtxt(path)
    th.io.write_trajectory(path, poses, time)
    np.testing.assert_allclose(np.loadtxt(path), expected, 0, 1e-5)


@pytest.mark.parametrize("name", ["poses.txt", "poses.gz"])
@pytest.mark.parametrize("format", ["tum", "kitti"])
def test_a_round_trip_loses_nothing(tmp_path, format, name):
    poses = [th.SE3.randn(1, dtype=F64, requires_grad=True) for _ in range(20)]
    th.io.write_trajectory(tmp_path / name, poses, format=format)
    found = th.io.read_trajectory(tmp_path / name)[0].tensor[0]
    assert_close(found, torch.cat([pose.tensor for pose in poses]), rtol=0, atol=1e-14)


def test_planar_poses_lie_on_the_ground(tmp_path):
    th.io.write_trajectory(tmp_path / "poses", th.SE2(torch.tensor([[1, 2, torch.pi / 2]], dtype=F64)))
    assert_close(th.io.read_trajectory(tmp_path / "poses")[0].tensor[0, 0], POSE - 3 * (POSE == 3))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "no poses"),
        ("1 2 3\n", "line 1: this line has 3 numbers"),
        (KITTI + "1 1 2 3 0 0 0 1\n", "line 2: a KITTI pose"),
        ("1 0 0 0 1 1 2 3\n", "line 1: the quaternion has length"),
        (KITTI + "1 0 0 0 1 0 0 0 1 4 5 6\n", "line 2: the matrix is not a rotation"),
        ("1 1 2 nan 0 0 0 1\n", "not a finite number"),
        ("# flight 3\n#time px py pz qw qx qy qz\n1 1 2 3 1 0 0 0\n", "line 2: this comment puts the quaternion's w"),
        ("#t, x, y, z, q_RS_w [], q_RS_x [], q_RS_y [], q_RS_z []\n1 1 2 3 1 0 0 0\n", "w first"),
        ("# time x y z w x y z\n1 1 2 3 1 0 0 0\n", "w first"),
        ("# t x y z q0 q1 q2 q3\n1 1 2 3 1 0 0 0\n", "w first"),
        ("# time, position xyz, quaternion wxyz\n1 1 2 3 1 0 0 0\n", "w first"),
        ("# t x y z qr qi qj qk\n1 1 2 3 1 0 0 0\n", "w first"),
        ("# t x y z rot.w rot.x rot.y rot.z\n1 1 2 3 1 0 0 0\n", "w first"),
        ("# t x y z qw(1) qx(1) qy(1) qz(1)\n# ROS has x y z w\n1 1 2 3 1 0 0 0\n", "line 1: this comment"),
        ("1,1,2,3,0,0,0,1\n", "separate fields with spaces"),
    ],
)
def test_a_bad_file_is_refused(tmp_path, text, words):
    (path := tmp_path / "poses.txt").write_text(text)
    with pytest.raises(th.io.FormatError, match=words):
        th.io.read_trajectory(path)


def test_bad_arguments_write_nothing(tmp_path):
    for poses, options, words in [
        (th.SE3.rand(2), {}, "batch of 2"),
        ([th.Point3()], {}, "Point3"),
        ([], {}, "one or more"),
        (POSE[None], {"times": [1, 2]}, "one number for each"),
        (POSE[None] * torch.nan, {}, "Pose 0"),
        (POSE, {}, "Pose 1 holds no rotation"),
        (torch.stack([POSE, 2 * POSE]), {}, "Pose 1 holds no rotation"),
        ([th.SE2(), th.SE3()], {}, "mixed"),
        ([POSE, POSE[:2]], {}, "one shape"),
        (POSE[None], {"times": np.array(["2014-06-24"], "datetime64[ns]")}, "numbers of seconds"),
        (POSE.expand(2, 3, 4).numpy(), {"times": torch.tensor([1.4e9, 1.4e9 + 1])}, "float32 cannot tell"),
        (POSE[None], {"format": "euroc"}, "'tum' or 'kitti'"),
    ]:
        with pytest.raises(ValueError, match=words):
            th.io.write_trajectory(tmp_path / "poses", poses, **options)
    assert not list(tmp_path.iterdir())


def test_times_that_float32_has_merged_are_refused(tmp_path):
    with pytest.raises(ValueError, match="float32 cannot tell"):
        th.io.write_trajectory(tmp_path / "tum.txt", [th.SE2()] * 4, 400_000 + 0.01 * torch.arange(4))


def test_a_gap_does_not_hide_merged_times(tmp_path):
    with pytest.raises(ValueError, match="float32 cannot tell"):
        th.io.write_trajectory(tmp_path / "tum.txt", [th.SE2()] * 4, 400_000 + torch.tensor([0, 0.01, 0.02, 9]))


def test_a_name_chooses_the_format_and_a_graph_gives_its_poses(tmp_path):
    (tmp_path / "graph").write_text("VERTEX_SE3:QUAT 7 1 2 3 0 0 1 1\n")
    graph = th.io.read(tmp_path / "graph")
    th.io.write_trajectory(tmp_path / "poses.kitti", graph, [5.0])
    th.io.write_trajectory(tmp_path / "poses.tum.gz", graph)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "poses.kitti"), POSE.flatten(), atol=1e-15)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "poses.tum.gz"), [0, 1, 2, 3, 0, 0, 0.5**0.5, 0.5**0.5])


def test_homogeneous_matrices_are_written(tmp_path):
    matrices = torch.cat([POSE, torch.eye(4, dtype=F64)[3:]])[None]
    th.io.write_trajectory(tmp_path / "poses", matrices.numpy())
    assert_close(th.io.read_trajectory(tmp_path / "poses")[0].tensor[0, 0], POSE)
    with pytest.raises(ValueError, match="last row of pose 0 .* transposed"):
        th.io.write_trajectory(tmp_path / "poses", matrices.mT)


@pytest.mark.parametrize("pose", [POSE, POSE[None]])
def test_a_list_of_matrices(tmp_path, pose):
    th.io.write_trajectory(path := tmp_path / "poses.tum", [pose, pose.numpy()])
    assert_close(th.io.read_trajectory(path)[0].tensor, POSE.expand(1, 2, 3, 4))


def test_whole_nanoseconds_keep_every_digit(tmp_path):
    times = np.array([1403636579763555584, 1403636579763555585])
    th.io.write_trajectory(tmp_path / "a.tum", [th.SE3(), th.SE3()], times)
    assert [int(row.split()[0]) for row in (tmp_path / "a.tum").read_text().splitlines()] == times.tolist()


@pytest.mark.parametrize("name", ["a.tum.xz", "a.npy", "a.csv"])
def test_a_name_that_promises_another_kind_of_file_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match="that its name promises"):
        th.io.write_trajectory(tmp_path / name, [th.SE3()])
