"""Priors, the dialects of TORO and iSAM, Bundler's files, and formats that are only named."""

import numpy as np
import pytest
import torch

import solver as th
from tests.io.samples import PRIORS, assert_same, bal_text, bundler_text, cost, graph_text, line, load, solve


def triangle(*diagonal):
    return line(np.diag(diagonal)[np.triu_indices(len(diagonal))])


@pytest.mark.parametrize("format", ["g2o", "toro"])
@pytest.mark.parametrize("dim", [2, 3])
def test_every_kind_is_written_back(tmp_path, dim, format):
    solution, least = solve(load(tmp_path, graph_text(dim, landmarks=True) + PRIORS[dim]))
    th.io.write(tmp_path / "out", solution, format=format)
    assert cost(again := th.io.read(tmp_path / "out")) == pytest.approx(least)
    if format == "g2o":
        assert_same(solution, again)


@pytest.mark.parametrize(
    ("record", "squares"),
    [
        ("EDGE_PRIOR_SE2 0 1 4 0 " + triangle(1, 3, 1), 12),
        ("EDGE_PRIOR_SE2_XY 0 0 0 " + triangle(1, 3), 13),
        ("VERTEX_XY 5 1 1\nEDGE_PRIOR_XY 5 0 3 " + triangle(1, 3), 13),
        ("VERTEX_XY 5 -2 2\nBR 0 5 -3 4 0.5 0.1", ((np.pi - 3) / 0.5) ** 2 + 100),
    ],
)
def test_residuals(tmp_path, record, squares):
    assert cost(load(tmp_path, "VERTEX_SE2 0 1 2 0\n" + record)) == pytest.approx(squares / 2)


def test_a_prior_measures_its_sensor(tmp_path):
    text = "PARAMS_SE3OFFSET 4 1 0 0 0 0 0 1\nEDGE_SE3_PRIOR 0 4 5 5 0 0 0 1 1 " + triangle(*[1] * 6)
    assert solve(load(tmp_path, text))[0].poses[0, :3] == pytest.approx([5, 4, 0], abs=1e-6)


@pytest.mark.parametrize(
    "priors",
    [
        "EDGE_SE3_PRIORXYZ 3 4 5 6 " + triangle(1, 1, 1),
        "EDGE_SE3_PRIOR 2 7 0 0 0 0 0.6 0 0.8 " + triangle(0, 0, 0, 1, 1, 1),
        "EDGE_SE3_PRIOR 2 7 9 9 9 0 0.6 0 0.8 " + triangle(*[1e-3] * 6),
    ],
    ids=["position", "rotation", "weak pose"],
)
def test_the_anchor_completes_the_priors_without_straining_them(tmp_path, priors):
    """One prior can always be met by moving the whole graph."""
    text = graph_text(3, landmarks=True)
    solution, least = solve(load(tmp_path, text + priors))
    assert least == pytest.approx(solve(load(tmp_path, text))[1], rel=1e-5)
    with torch.inference_mode():
        info = th.GaussNewton(solution.objective()).optimize()
    assert info.status[0].name == "CONVERGED"


def test_two_fixes_turn_the_whole_graph(tmp_path):
    text = "".join(f"EDGE_SE3:QUAT {i} {i + 1} 1 0 0 0 0 0 1 " + triangle(*[1] * 6) for i in range(2))
    text += "".join(f"EDGE_SE3_PRIORXYZ {i} {5 + 0.8 * i} {0.6 * i} 1 " + triangle(1, 1, 1) for i in (0, 2))
    assert solve(load(tmp_path, text))[0].poses[1, :3] == pytest.approx([5.8, 0.6, 1], abs=1e-4)


@pytest.mark.parametrize("noise", ["information", "covariance", "sqrt-information"])
def test_the_user_says_what_a_matrix_is(tmp_path, noise):
    root = np.triu(np.random.default_rng(0).uniform(1, 2, (3, 3)))
    matrix = {"information": root.T @ root, "covariance": np.linalg.inv(root.T @ root), "sqrt-information": root}[noise]
    text = line("ODOMETRY 0 1 1 0 0", matrix[np.triu_indices(3)]) + "LANDMARK 1 0 2 0 1 0 1\n"
    with pytest.raises(th.io.FormatError, match="line 1: .*--noise"):
        load(tmp_path, text)
    with pytest.warns(th.io.DataWarning, match="10 is added"):
        graph = load(tmp_path, text, noise=noise)
    np.testing.assert_allclose(graph.information[0], root.T @ root)
    assert solve(graph)[0].landmarks[0] == pytest.approx([3, 0])
    th.io.write(tmp_path / "out", graph)
    assert_same(graph, th.io.read(tmp_path / "out"))


def test_toros_own_tags_and_bare_edges(tmp_path):
    text = graph_text(2, toro=True)
    assert_same(load(tmp_path, text), load(tmp_path, text.replace("VERTEX2", "VERTEX").replace("EDGE2", "EDGE")))
    with pytest.warns(th.io.DataWarning, match=r"1 EDGE2 record has no information \(first: line 14\)"):
        np.testing.assert_equal(load(tmp_path, text + "EDGE2 0 3 1 2 3\n").information[-1], np.eye(3))


def test_bundler(tmp_path):
    scene = load(tmp_path, bundler_text())
    assert cost(scene) == pytest.approx(cost(load(tmp_path, bal_text())))
    solution, least = solve(scene, 5)
    for format in ("bal", None):
        th.io.write(tmp_path / "out", solution, format=format)
        assert cost(again := th.io.read(tmp_path / "out")) == pytest.approx(least)
    assert_same(solution, again, ignore=["cameras"])
    assert (tmp_path / "out").read_text().splitlines()[17:22] == ["0.0 0.0 0.0"] * 5


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("NVM_V3\n\n2\n", "VisualSFM"),
        ("ply\nformat ascii 1.0\n", "PLY"),
        ("SQLite format 3\0", "SQLite"),
        ('{\n "views": []}', "JSON"),
        ("# timestamp tx ty tz qx qy qz qw\n1.5 0 0 0 0 0 0 1\n", "TUM"),
        ('<!-- A licence. -->\n<robot name="arm"/>', "URDF robot"),
        ('<?xml version="1.0"?>\n<sdf version="1.6"/>', "SDF"),
        ("\n<!DOCTYPE html>\n<html>", "web page"),
        ('<document version="1.4.0"/>', "XML"),
        ("%YAML:1.0\nCamera.fx: 458.654\n", "YAML"),
        ("# Blender\no Cube\nv -1.0 1.0 1.0\n", "OBJ"),
        ("#timestamp [ns],w_RS_S_x [rad s^-1]\n1403636579758555392,-0.099\n", "EuRoC"),
        ("BR 0 1 0 1 0 1\n", "line 1: the sigmas"),
        (bundler_text().rsplit("\n", 2)[0], "ends after 55 of the 56 lines"),
        (bundler_text().replace("\n3 0 0 ", "\n3 3 0 "), "line 25: camera 3 .* not registered"),
        (bundler_text().replace("\n3 0 0 ", "\n4 0 0 "), "line 25: a list of 4 views"),
    ],
    ids=range(16),
)
def test_refusals_name_the_cause(tmp_path, text, cause):
    with pytest.raises(th.io.FormatError, match=cause):
        load(tmp_path, text, skip_unknown=True)


def test_public_files_cost_what_gtsam_says(data):
    gtsam = pytest.importorskip("gtsam")
    path = data("posegraph/bearing-range.graph")
    graph = th.io.read(path)
    factors, values = gtsam.load2D(str(path), None, 0, False, True, gtsam.NoiseFormat.NoiseFormatTORO)
    best = gtsam.LevenbergMarquardtOptimizer(factors, values).optimize()
    assert solve(graph)[1] == pytest.approx(factors.error(best), rel=1e-3)

    path = data("bundler/Balbianello.out")
    scene = gtsam.SfmData.FromBundlerFile(str(path))
    tracks = [scene.track(j) for j in range(scene.numberTracks())]
    misses = [scene.camera(i).project(t.point3()) - pixel for t in tracks for i, pixel in t.measurements]
    assert cost(th.io.read(path)) == pytest.approx(np.square(misses).sum() / 2, rel=1e-3)


def test_landmarks_with_vertex_lines_may_share_ids_with_poses(tmp_path):
    vertices = "VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 1 0 0\nVERTEX_XY 1 3 0\nVERTEX_XY 2 0 4\nFIX 1 2\n"
    edges = "EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1\nEDGE_SE2_XY 1 1 1 0 1 0 1\nEDGE_PRIOR_XY 2 0 6 1 0 1\n"
    with pytest.warns(th.io.DataWarning, match="10 is added"):
        graph = load(tmp_path, vertices + edges)
    assert (graph.landmark_ids.tolist(), graph.fixed.tolist()) == ([11, 12], [1, 12])
    assert graph.objective().error_metric().item() == pytest.approx((1 + 2**2) / 2)


def test_skipping_a_vertex_skips_its_fix(tmp_path):
    text = "EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1\nVERTEX_PLANE 2 0 0 1 0\nFIX 1 2\n"
    with pytest.warns(th.io.DataWarning, match="skipped"):
        assert load(tmp_path, text, skip_unknown=True).fixed.tolist() == [1]
