from dataclasses import replace

import numpy as np
import pytest
import torch

import solver as th
from tests.io.samples import INTRINSICS, SAMPLES, bal_text, colmap_texts, cost, load, solve


def test_ladybug_reaches_ceres_optimum(data):
    problem = th.io.read(data("bal/problem-49-7776-pre.txt"))
    assert cost(problem) == pytest.approx(850912.46, rel=1e-8)
    assert solve(problem, 10)[1] < 13353.6  # Where Ceres is after as many iterations.
    solution, final = solve(problem, 30)
    assert final < 13350 and cost(solution) == pytest.approx(final, rel=1e-8)


@pytest.mark.parametrize("noise", [1e-12, 1e-10, 1e-8, 1e-4])
def test_ladybug_does_not_depend_on_round_off(data, noise):
    """Its first step puts points on the planes of cameras. Undamped steps from there would go anywhere."""
    problem = th.io.read(data("bal/problem-49-7776-pre.txt"))
    points = problem.points * np.random.default_rng(0).normal(1, noise, problem.points.shape)
    assert solve(replace(problem, points=points), 10)[1] < 13353.6


@pytest.mark.parametrize("scene", ["generated", "crane"])
def test_residuals_match_pycolmap(tmp_path, data, scene):
    pycolmap = pytest.importorskip("pycolmap")
    load(tmp_path, colmap_texts(list(INTRINSICS)))
    path = tmp_path / "sample" if scene == "generated" else data("colmap/crane_mast_8imgs")
    ours, theirs, expected = th.io.read(path), pycolmap.Reconstruction(path), []
    for point in map(theirs.point3D, ours.point_ids.tolist()):
        for element in point.track.elements:
            image = theirs.image(element.image_id)
            pose = image.cam_from_world()
            pose.rotation.normalize()  # The file's quaternions have six digits.
            expected.append(image.camera.img_from_cam(pose * point.xyz) - image.point2D(element.point2D_idx).xy)
    np.testing.assert_allclose(ours.reprojection_errors(), np.linalg.norm(expected, axis=1), atol=1e-9)
    assert cost(ours) == pytest.approx(np.square(expected).sum() / 2, rel=1e-10)


def test_the_bal_camera(tmp_path):
    problem = load(tmp_path, bal_text(noise=0))
    assert cost(problem) < 1e-20
    problem.pixels[4] += [3, 4]
    assert cost(problem) == pytest.approx(12.5) and problem.reprojection_errors()[4] == pytest.approx(5)
    assert "native" in th.GaussNewton(problem.objective(loss="huber")).explain()


@pytest.mark.parametrize("model", INTRINSICS)
def test_shared_intrinsics_are_recovered(tmp_path, model):
    scene = load(tmp_path, colmap_texts([model], noise=0, points=30, each=6))
    scene.camera_parameters[0] *= 1.03
    scene.points += 0.01
    solution, final = solve(scene)
    assert final < 1e-9 and solution.errors.max() < 1e-5
    np.testing.assert_allclose(solution.camera_parameters[0], INTRINSICS[model], rtol=1e-4)
    assert "native" in th.GaussNewton(scene.objective()).explain()


def test_holding_intrinsics(tmp_path):
    scene = load(tmp_path, SAMPLES["colmap"])
    before = np.concatenate(scene.camera_parameters)
    for hold, kept in (("nothing", []), ("principal-point", [2, 3, 9, 10]), ("intrinsics", list(range(11)))):
        after = np.concatenate(solve(scene, 5, hold=hold)[0].camera_parameters)
        assert np.flatnonzero(after == before).tolist() == kept


def test_anchoring_removes_exactly_the_gauge(tmp_path):
    scene = load(tmp_path, colmap_texts())
    ranks = []
    for anchor in (False, True):
        gram = th.DenseLinearization(scene.objective(hold="intrinsics", anchor=anchor)).AtA[0]
        ranks.append(len(gram) - int(torch.linalg.matrix_rank(gram, rtol=1e-12)))
    assert ranks == [7, 0]
    assert solve(scene, hold="intrinsics", anchor=True)[1] == pytest.approx(solve(scene, hold="intrinsics")[1])


def test_unsupported_cameras_are_kept_but_left_out(tmp_path):
    texts = colmap_texts(["PINHOLE", "OPENCV"])
    scene = load(tmp_path, texts | {"cameras.txt": texts["cameras.txt"].replace("CV", "CV_NEW")}, skip_unknown=True)
    with pytest.warns(th.io.DataWarning, match="30 observations"):
        solution, _ = solve(scene, 3)
    assert solution.camera_models[1] == "OPENCV_NEW"
    np.testing.assert_equal(solution.camera_parameters[1], INTRINSICS["OPENCV"])


def test_pixels_and_weights_can_be_learned(tmp_path):
    objective = load(tmp_path, colmap_texts()).objective(hold="intrinsics", anchor=True)
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective, abs_err_tolerance=0, rel_err_tolerance=0))
    pixels, ramp = objective.aux_vars["pixels"].tensor, torch.rand(1, 30, 1, dtype=torch.float64)

    def point(x):
        inputs = {"pixels": pixels + x[0] * ramp, "weights": 1 + x[1] * ramp}
        return layer(inputs, {"backward_mode": "implicit"})[0]["points"][0, 0]

    x = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(point, x, eps=1e-3, atol=1e-6, nondet_tol=1e-7)


def test_the_cost_checks_its_arguments():
    arguments = th.SE3(), th.Vector(3), th.Point3(), th.Point2()
    with pytest.raises(ValueError, match="intrinsics of OPENCV"):
        th.eb.CameraReprojection(*arguments, "OPENCV")
    with pytest.raises(ValueError, match="not 'ORTHOGRAPHIC'"):
        th.eb.CameraReprojection(*arguments, "ORTHOGRAPHIC")
