"""Camera models and rigs, against pycolmap."""

import dataclasses
import warnings

import numpy as np
import pytest
import torch

import solver as th
from solver.embodied.cameras import MODELS
from tests.io.samples import assert_same, cost, load, rig_texts, solve

NAMES = list(MODELS)[1:]


def intrinsics(model, rng):
    usual = {
        "f": 500,
        "fx": 500,
        "fy": 520,
        "cx": 320,
        "cy": 240,
        "w": 640,
        "h": 480,
        "alpha": 0.6,
        "beta": 1.1,
        "omega": 0.9,
    }
    return np.array([usual.get(name, rng.uniform(-0.05, 0.05)) for name in MODELS[model].parameters], float)


@pytest.mark.parametrize("model", NAMES)
def test_projections_equal_pycolmaps(model):
    pycolmap, rng = pytest.importorskip("pycolmap", minversion="4.2"), np.random.default_rng(0)
    camera = pycolmap.Camera(model=model, width=640, height=480, params=intrinsics(model, rng))
    assert int(camera.model) == NAMES.index(model)
    points = np.column_stack([rng.uniform(-2, 2, (60, 2)) * np.r_[0, np.logspace(-9, 0, 59)][:, None], np.full(60, 2)])
    errors = MODELS[model].error(*map(torch.tensor, (points, camera.params[None], camera.img_from_cam(points))))
    assert errors.abs().max() < 1e-7


@pytest.mark.parametrize("model", NAMES)
def test_derivatives_on_and_near_the_axis(model):
    c = torch.tensor(intrinsics(model, np.random.default_rng(0)))[None].requires_grad_()
    points = torch.tensor([[0, 0, 2], [0.1414, 0, 2], [0.1415, 0, 2]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda p, c: MODELS[model].error(p, c, p.new_ones(3, 2) * 99), (points, c), atol=1e-6
    )


def test_an_equirectangular_error_crosses_the_seam():
    behind, size, pixel = torch.tensor([0, 0, -1.0]), torch.tensor([200, 100.0]), torch.tensor([2, 50.0])
    assert MODELS["EQUIRECTANGULAR"].error(behind, size, pixel).tolist() == pytest.approx([-2, 0], abs=1e-4)


@pytest.mark.parametrize("format", ["colmap-text", "colmap-binary"])
def test_rigs_are_recovered_and_pycolmap_agrees(tmp_path, format):
    pycolmap = pytest.importorskip("pycolmap", minversion="4.2")
    pycolmap.set_random_seed(0)
    options = pycolmap.SyntheticDatasetOptions(num_rigs=2, num_cameras_per_rig=2, num_frames_per_rig=3, num_points3D=30)
    getattr(pycolmap.synthesize_dataset(options), "write_" + format[7:])(tmp_path)
    truth = th.io.read(tmp_path)
    assert cost(truth) < 1e-15
    objective = truth.objective(hold="intrinsics")
    objective.optim_vars["sensor_poses"].tensor[0, 1, :, 3] += 0.05
    spoilt = truth.with_solution(objective)
    held, least = solve(spoilt, hold="intrinsics", hold_rigs=True, anchor=True)
    assert least > 1 and least == pytest.approx(solve(spoilt, hold="intrinsics", hold_rigs=True)[1], rel=1e-4)
    np.testing.assert_equal(held.rigs.sensor_poses, spoilt.rigs.sensor_poses)
    assert solve(spoilt, hold="intrinsics", anchor=True)[1] < 1e-8

    th.io.write(tmp_path, spoilt)
    theirs = pycolmap.Reconstruction(tmp_path)
    theirs.update_point_3d_errors()
    assert (theirs.num_rigs(), theirs.num_frames()) == (2, 6)
    assert [theirs.point3D(i).error for i in spoilt.point_ids] == pytest.approx(spoilt.errors)


def test_frames_decide_the_poses_and_edits_must_respect_them(tmp_path):
    model = load(tmp_path, rig_texts())
    np.testing.assert_allclose(model.poses[3, :3] - model.poses[0, :3], [0.5, 0, 0], atol=1e-12)
    th.io.write(tmp_path / "out", model)
    assert_same(model, th.io.read(tmp_path / "out"))
    model.poses[3, 0] += 1
    with pytest.raises(ValueError, match="frame 1 do not fit its rig.*rigs to None"):
        th.io.write(tmp_path / "out", model)
    th.io.write(tmp_path / "out", untied := dataclasses.replace(model, rigs=None))
    assert_same(untied, th.io.read(tmp_path / "out"))


def test_poses_that_were_edited_beside_the_frames_get_a_warning(tmp_path):
    with pytest.warns(th.io.DataWarning, match=r"2 images \(first: id 12\) differ from the images file's"):
        model = load(tmp_path, rig_texts())
    th.io.write(tmp_path / "out", model)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        th.io.read(tmp_path / "out")
