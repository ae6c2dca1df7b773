import warnings

import numpy as np
import pytest
import torch
from scipy.sparse import coo_matrix, csgraph

import solver as th
from solver._sparse import components
from tests.io.samples import SAMPLES, assert_same, colmap_texts, graph_text, load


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
