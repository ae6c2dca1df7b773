import dataclasses
import itertools
import warnings

import numpy as np
import pytest
import torch
from scipy.sparse import coo_matrix, csgraph

import solver as th
from solver._sparse import components
from solver.cli import main
from solver.lie import se3
from tests.io.samples import SAMPLES, assert_same, bundler_text, colmap_texts, cost, graph_text, load, rig_texts, solve


@pytest.mark.parametrize("content", [graph_text(2), graph_text(3), colmap_texts()], ids=["2D", "3D", "COLMAP"])
def test_map_coordinates_in_float32_get_a_warning(tmp_path, content):
    data, shift = load(tmp_path, content), np.array([5e5, 5.4e6, 0])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data.objective(dtype=torch.float32)
        if isinstance(data, th.io.PoseGraph):
            data.poses[:, :2] += shift[:2]
        else:
            data.poses[:, :3] -= data.camera_from_world()[:, :, :3].numpy() @ shift
            data.points += shift
        warnings.filterwarnings("ignore", "The scene lies far")
        data.objective()
    with pytest.warns(th.io.DataWarning, match="use float64"):
        data.objective(dtype=torch.float32)


def test_an_unknown_fixed_id_is_refused(tmp_path):
    graph = load(tmp_path, graph_text(2))
    graph.fixed = np.array([12345])
    with pytest.raises(ValueError, match="id 12345"):
        graph.objective()


@pytest.mark.parametrize("name", SAMPLES)
def test_with_solution_takes_all_that_a_layer_returns(tmp_path, name):
    data = load(tmp_path, SAMPLES[name])
    layer = th.TheseusLayer(th.LevenbergMarquardt(data.objective(), max_iterations=1))
    assert_same(data.with_solution(layer()), data.with_solution(layer.objective))


@pytest.mark.parametrize("links", [0, 100, 300, 1000])
def test_components_agree_with_scipy(links):
    pairs = np.random.default_rng(links).integers(0, 400, (links, 2))
    pairs = np.concatenate([pairs, np.column_stack([np.arange(400, 599), np.arange(401, 600)])])
    labels = csgraph.connected_components(coo_matrix((np.ones(len(pairs)), pairs.T), (600, 600)), directed=False)[1]
    assert np.array_equal(components(600, pairs), np.unique(labels, return_index=True)[1][labels])


SCENES = {"bal": SAMPLES["bal"], "bundler": bundler_text(), "colmap": colmap_texts(), "rig": rig_texts()}
ECEF = np.array([4.2e6, 6.7e5, 4.7e6])


@pytest.mark.parametrize("name", SCENES)
def test_a_translated_scene_sees_the_same_from_cameras_that_have_moved(tmp_path, name):
    scene = load(tmp_path, SCENES[name])
    far, used = scene.translated(ECEF), np.unique(scene.observations[:, 0])
    np.testing.assert_allclose(far.reprojection_errors(), scene.reprojection_errors(), atol=1e-5)
    before, after = (se3.inverse(x.camera_from_world())[used, :, 3].numpy() for x in (scene, far))
    np.testing.assert_allclose(after, before + ECEF, rtol=0, atol=1e-7)
    if name == "bundler":
        assert not far.cameras[-1].any()  # It is not registered.
    with pytest.warns(th.io.DataWarning, match=r"scene.translated\(\[-4[12]\d{5}"):
        far.objective()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        far.translated(-ECEF).objective()
    with pytest.raises(ValueError, match="three numbers"):
        scene.translated([1, 2])


@pytest.mark.parametrize("name", SCENES)
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_the_command_solves_a_far_scene_as_it_does_a_near_one(tmp_path, name, dtype):
    scene, solved = load(tmp_path, SCENES[name]), []
    for folder, offset in (("near", 0 * ECEF), ("far", ECEF)):
        th.io.write(path := tmp_path / folder, scene.translated(offset))
        assert main(["solve", str(path), "-q", "-o", str(path), "--hold", "intrinsics", "--dtype", dtype]) == 0
        solved.append(th.io.read(path).translated(-offset))
    assert cost(solved[1]) == pytest.approx(cost(solved[0]), rel=1e-3)
    near, far = (np.linalg.norm(x.points - scene.points, axis=1).mean() for x in solved)
    assert far < 2 * near


def chain(ids, extra=""):
    return "".join(f"EDGE_SE2 {i} {j} 1 0 0 1e4 0 0 1e4 0 1e4\n" for i, j in itertools.pairwise(ids)) + extra


@pytest.mark.parametrize("second", [1000, ord("b") << 56])
@pytest.mark.parametrize("stride", [1, 7])
def test_an_edge_from_one_robot_to_the_next_is_no_odometry(tmp_path, second, stride):
    graph = load(tmp_path, chain([first + stride * k for first in (0, second) for k in range(5)]))
    assert graph.odometry.tolist() == [True] * 4 + [False] + [True] * 4


def test_odometry_does_not_depend_on_how_rows_are_written(tmp_path):
    graph = load(tmp_path, chain([0, 1, 2, 3, 0]))
    for edges in (graph.edges.astype(np.uint32), np.where(graph.edges == 3, -1, graph.edges)):
        assert dataclasses.replace(graph, edges=edges).odometry.tolist() == [True, True, True, False]


@pytest.mark.parametrize("stiffness", [1e8, 1e14, 1e18])
@pytest.mark.parametrize("by", ["compass", "fix"])
def test_a_stiff_anchor_leaves_free_a_heading_that_is_weakly_measured(tmp_path, stiffness, by):
    anchor = f"{stiffness} 0 {stiffness}"
    priors = {
        "compass": f"EDGE_PRIOR_SE2 0 0 0 1 {stiffness} 0 0 {stiffness} 0 1\n",
        "fix": f"EDGE_PRIOR_SE2_XY 0 0 0 {anchor}\nEDGE_PRIOR_SE2_XY 5 {5 * np.cos(1)} {5 * np.sin(1)} 0.04 0 0.04\n",
    }
    graph = load(tmp_path, "".join(f"VERTEX_SE2 {i} {i} 0 0\n" for i in range(6)) + chain(range(6), priors[by]))
    np.testing.assert_allclose(solve(graph)[0].poses[:, 2], 1, atol=1e-5)


def test_poses_in_float32_can_be_started_from(tmp_path):
    graph = load(tmp_path, graph_text(2))
    narrow = dataclasses.replace(graph, poses=graph.poses.astype(np.float32))
    assert cost(narrow, init="auto") == pytest.approx(cost(graph, init="auto"), rel=1e-3)


@pytest.mark.parametrize("information", [0, 1e-20])
def test_a_heading_whose_information_stands_for_none_is_held(tmp_path, information):
    graph = load(tmp_path, chain(range(6), f"EDGE_PRIOR_SE2 0 0 0 1 1 0 0 1 0 {information}\n"))
    (optimizer := th.GaussNewton(graph.objective())).optimize()
    assert optimizer.covariance("poses")[0, 0, 2, 2] == 0
