import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import solver as th
from tests.io.samples import SAMPLES, assert_same, cost, graph_text, load, solve

UNIT = " 1 0 0 1 0 1\n"


@pytest.mark.parametrize(
    ("name", "init", "start", "optimum"),
    [
        ("sphere2500", "file", 1305657.71, 675.70096),
        ("parking-garage", "file", 8363.602, 0.6341924),
        ("smallGrid3D", "file", 83894.333, 517.92533),
        ("intel", "file", 276.99790, 22.502117),
        ("manhattanOlson3500", "file", 35381.044, 73.039364),
        ("manhattanOlson3500", "chordal", None, 73.039364),
        ("CSAIL", "file", None, 20.275442),
        ("torus3D", "chordal", None, 12117.637),
    ],
)
def test_public_graphs_reach_gtsams_optima(data, name, init, start, optimum):
    graph = th.io.read(data(f"posegraph/{name}.g2o"))
    assert start is None or cost(graph) == pytest.approx(start, rel=1e-7)
    solution, final = solve(graph, init=init)
    assert final == pytest.approx(optimum, rel=1e-6) and cost(solution) == pytest.approx(final, rel=1e-9)


def test_cubicle_warns_once(data):
    with pytest.warns(th.io.DataWarning, match="5,021 information matrices") as caught:
        th.io.read(data("posegraph/cubicle.g2o")).objective()
    assert len(caught) == 1


def test_toro_with_equiv_costs_what_gtsam_says(data):
    gtsam, path = pytest.importorskip("gtsam"), data("posegraph/w100.graph")
    factors, values = gtsam.load2D(str(path))
    with pytest.warns(th.io.DataWarning, match="EQUIV"):
        assert th.io.read(path).objective().error_metric().item() == pytest.approx(factors.error(values), rel=1e-9)


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("toro", [False, True])
def test_conventions_agree_with_scipys_rotations(tmp_path, dim, toro):
    assert cost(load(tmp_path, graph_text(dim, toro=toro, landmarks=True, noise=0))) < 1e-25
    noisy = load(tmp_path, graph_text(dim, toro=toro, landmarks=True))
    assert cost(noisy) == pytest.approx(cost(load(tmp_path, graph_text(dim, landmarks=True))), rel=1e-10)
    assert th.GaussNewton(noisy.objective()).explain().count("native") == 2


@settings(max_examples=10)
@given(seed=st.integers(0, 999), dim=st.sampled_from([2, 3]), init=st.sampled_from(["file", "tree", "chordal"]))
def test_starts_are_exact_without_noise(tmp_path_factory, seed, dim, init):
    graph = load(tmp_path_factory.mktemp("start"), graph_text(dim, landmarks=True, noise=0, seed=seed))
    truth = graph.objective().optim_vars
    graph.fixed = np.array([3])
    for values in (graph.poses[:3], graph.poses[4:], graph.landmarks):
        values[:] = np.nan if init == "file" else 1
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", th.io.DataWarning)
        start = graph.objective(init=init).optim_vars
    for name in truth:
        torch.testing.assert_close(start[name].tensor, truth[name].tensor, rtol=0, atol=1e-9)


def test_a_missing_vertex_among_others_is_reported(tmp_path):
    with pytest.warns(th.io.DataWarning, match="1 pose has no vertex line .first: id 66"):
        load(tmp_path, graph_text(2) + "EDGE_SE2 0 66 1 0 0" + UNIT).objective()


def test_order_of_records_and_ids_do_not_matter(tmp_path):
    rows = graph_text(2).splitlines(keepends=True)
    clean = load(tmp_path, "".join(rows))
    assert_same(clean, load(tmp_path, "".join(rows[6:] + rows[5::-1] + rows[:1])))
    clean.ids = 2**60 + 1 + 2 * clean.ids
    th.io.write(tmp_path / "far", clean)
    assert_same(clean, th.io.read(tmp_path / "far"))


@pytest.mark.parametrize("init", ["file", "tree", "chordal"])
def test_fix_is_honoured_and_other_components_are_anchored(tmp_path, init):
    text = "".join(f"VERTEX_SE2 {i} {i} 0 0\n" for i in range(7)) + "VERTEX_XY 9 1 1\nFIX 0\nFIX 2\n"
    text += "".join(f"EDGE_SE2 {i} {j} {step} 0 0{UNIT}" for i, j, step in [(0, 1, 2), (1, 2, 1), (5, 4, 3), (4, 4, 0)])
    graph = load(tmp_path, text)
    objective = graph.objective(init=init)
    th.GaussNewton(objective).optimize()
    np.testing.assert_allclose(graph.with_solution(objective).poses[:, 0], [0, 1.5, 2, 3, 4, 1, 6], atol=1e-9)


def test_indefinite_information_is_projected_and_singular_is_kept(tmp_path):
    vertices = "VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 1 2 0\n"
    with pytest.warns(th.io.DataWarning, match="1 information matrix is"):
        objective = load(tmp_path, vertices + "EDGE_SE2 0 1 0 0 0 1 2 0 1 0 1\n").objective()
    assert objective.error_metric().item() == pytest.approx(0.5 * 3 * 9 / 2)  # Eigenvalue 3 along (1, 1)/√2 remains.
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        objective = load(tmp_path, vertices + "EDGE_SE2 0 1 0 0 0 1 1 0 1 0 0\n").objective()
    assert objective.error_metric().item() == pytest.approx(4.5)


def test_toro_tags_with_g2os_order(tmp_path):
    with pytest.warns(th.io.DataWarning, match="g2o's order"):
        graph = load(tmp_path, "EDGE2 0 1 1 0 0 2 0 0 3 0 4\n")
    usual = load(tmp_path, "EDGE2 0 1 1 0 0 2 0 3 4 0 0\n")
    assert (graph.information_order, usual.information_order) == ("g2o", "toro")
    np.testing.assert_equal([graph.information[0], usual.information[0]], [np.diag([2, 3, 4])] * 2)


def test_edge3_without_information_has_the_identity(tmp_path):
    graph = load(tmp_path, "EDGE3 0 1 1 0 0 0 0 0" + " 2" * 21 + "\nEDGE3 1 2 1 0 0 0 0 0\n" + SAMPLES["g2o-3d"])
    np.testing.assert_equal(graph.information[:2], [np.full((6, 6), 2), np.eye(6)])


def test_losses_apply_to_each_edge(tmp_path):
    text = "".join(f"VERTEX_SE2 {i} 0 0 0\n" for i in range(3)) + f"EDGE_SE2 0 1 3 0 0{UNIT}EDGE_SE2 0 2 5 0 0{UNIT}"
    graph = load(tmp_path, text)
    assert cost(graph, loss="huber", loss_scale=2) == pytest.approx((2 * 2 * 3 - 4 + 2 * 2 * 5 - 4) / 2)
    assert cost(graph, loss="huber", loss_scale=2, trust_odometry=True) == pytest.approx((9 + 2 * 2 * 5 - 4) / 2)
    for options in ({"loss": "l3"}, {"loss_scale": 1.0}, {"init": "zero"}):
        with pytest.raises(ValueError, match=next(iter(options))):
            graph.objective(**options)


def test_measurements_and_weights_can_be_learned(tmp_path):
    graph = load(tmp_path, SAMPLES["g2o-2d"])
    objective = graph.objective(loss="cauchy", trust_odometry=True)
    layer = th.TheseusLayer(th.LevenbergMarquardt(objective, abs_err_tolerance=0, rel_err_tolerance=0))
    given = {name: objective.aux_vars[name].tensor for name in ("measurements", "weights", "sighting_measurements")}

    def landmarks(scales):
        inputs = {
            "measurements": given["measurements"] + scales[0] * torch.tensor([1.0, 0, 0, 0]),
            "weights": given["weights"] * (1 + scales[1]),
            "sighting_measurements": given["sighting_measurements"] * (1 + scales[2]),
        }
        return layer(inputs, {"backward_mode": "implicit"})[0]["landmarks"]

    scales = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(landmarks, scales, eps=1e-4, atol=1e-5, nondet_tol=1e-7)
    assert_same(graph, load(tmp_path, SAMPLES["g2o-2d"]))
