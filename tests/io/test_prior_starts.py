"""Graphs whose priors are in another frame than their edges, as satellite fixes are."""

import dataclasses
import json

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import solver as th
from solver.cli import main

PRIORS = [(2, "EDGE_PRIOR_SE2"), (2, "EDGE_PRIOR_SE2_XY"), (3, "EDGE_SE3_PRIOR"), (3, "EDGE_SE3_PRIORXYZ")]


def line(*fields):
    return " ".join(str(x) for field in fields for x in np.ravel(field)) + "\n"


def drive(dim, prior):
    """Exact edges and priors, far from the origin and facing backwards, and the true positions."""
    rng, count = np.random.default_rng(0), 12
    turns = Rotation.from_rotvec(rng.normal(size=(count, 3)) * [dim - 2, dim - 2, 1] / 3 + [0, 0, 3])
    places = (rng.normal(size=(count, 3)).cumsum(0) + [5e5, 4e6, 90]) * [1, 1, dim - 2]
    mount, lever = Rotation.from_rotvec([0.3, 1, 2]), np.array([1.0, 2, 3])

    def pose(turn, place):
        return np.r_[place, turn.as_quat()] if dim == 3 else np.r_[place[:2], turn.as_rotvec()[2]]

    text = line("PARAMS_SE3OFFSET", 4, pose(mount, lever)) if dim == 3 else ""
    for i in range(count - 1):
        step = pose(turns[i].inv() * turns[i + 1], turns[i].inv().apply(places[i + 1] - places[i]))
        text += line("EDGE_SE2" if dim == 2 else "EDGE_SE3:QUAT", i, i + 1, step)
    if prior == "EDGE_SE3_PRIOR":
        text += line(prior, 5, 4, pose(turns[5] * mount, places[5] + turns[5].apply(lever)))
    elif prior == "EDGE_PRIOR_SE2":
        text += line(prior, 5, pose(turns[5], places[5]))
    elif prior == "EDGE_PRIOR_XY":
        for i in range(0, count, 3):
            text += line("EDGE_SE2_XY", i, 100 + i, 1, 2)
            text += line(prior, 100 + i, (places[i] + turns[i].apply([1, 2, 0]))[:2])
    elif prior == "EDGE_SE3_PRIORXY":  # With heights that are measured apart.
        text += "".join(line(prior, i, places[i, :2]) for i in range(count))
        text += "".join(line("EDGE_SE3_PRIORXYZ", i, 0, 0, places[i, 2], 0, 0, 0, 0, 0, 1) for i in range(count))
    else:
        text += "".join(line(prior, i, places[i, :dim]) for i in range(0, count, 3))
    return text, places[:, :dim]


@pytest.mark.filterwarnings("ignore::solver.io.DataWarning")
@pytest.mark.parametrize("init", ["file", "aligned", "tree", "chordal", "auto"])
@pytest.mark.parametrize("dim, prior", PRIORS)
def test_a_start_from_the_edges_lies_on_the_priors(tmp_path, dim, prior, init):
    text, places = drive(dim, prior)
    if init != "file":
        text += line("VERTEX_SE2 0 0 0 0" if dim == 2 else "VERTEX_SE3:QUAT 0 0 0 0 0 0 0 1")
    (tmp_path / "graph").write_text(text)
    graph = th.io.read(tmp_path / "graph")
    np.testing.assert_allclose(graph.with_solution(graph.objective(init=init)).poses[:, :dim], places, 0, 1e-5)


@pytest.mark.filterwarnings("ignore::solver.io.DataWarning")
def test_a_held_pose_is_not_moved_onto_the_priors(tmp_path):
    (tmp_path / "graph").write_text(drive(2, "EDGE_PRIOR_SE2")[0] + "VERTEX_SE2 0 1 2 0.5\nFIX 0\n")
    graph = th.io.read(tmp_path / "graph")
    np.testing.assert_allclose(graph.with_solution(graph.objective(init="chordal")).poses[0], [1, 2, 0.5])


def test_a_renumbered_landmark_keeps_its_prior_and_all_its_sightings(tmp_path):
    (tmp_path / "graph").write_text(
        "BR 0 1 0 1 1 1\nBR 1 5 0 1 1 1\nEDGE_SE2_XY 0 5 3 2 1 0 1\nEDGE_PRIOR_XY 5 10 10 1 0 1\n"
    )
    with pytest.warns(th.io.DataWarning, match="10 is added"):
        graph = th.io.read(tmp_path / "graph")
    assert graph.landmark_ids.tolist() == [11, 15]
    assert graph.sightings[0, 1] == graph.factors["landmark_priors"].vertices[0, 0] == 1


@pytest.mark.filterwarnings("ignore::solver.io.DataWarning")
def test_a_false_position_does_not_drag_the_start(tmp_path):
    text, places = drive(2, "EDGE_PRIOR_SE2_XY")
    (tmp_path / "graph").write_text(text + "EDGE_PRIOR_SE2_XY 4 0 0\n")
    graph = th.io.read(tmp_path / "graph")
    objective = graph.objective(loss="tukey")
    th.LevenbergMarquardt(objective, max_iterations=50).optimize()
    np.testing.assert_allclose(graph.with_solution(objective).poses[:, :2], places, 0, 1e-3)


def in_its_own_frame(path, text):
    """Writes the graph with vertex lines that begin at the origin, as odometry gives them."""
    path.write_text(text)
    graph = th.io.read(path)
    alone = dataclasses.replace(graph, factors={})
    th.io.write(path, dataclasses.replace(alone.with_solution(alone.objective()), factors=graph.factors))
    return str(path)


@pytest.mark.filterwarnings("ignore::solver.io.DataWarning")
@pytest.mark.parametrize("loss", ["tukey", "welsch"])
@pytest.mark.parametrize("dim, prior", [*PRIORS, (2, "EDGE_PRIOR_XY"), (3, "EDGE_SE3_PRIORXY")])
def test_a_robust_solve_ends_on_priors_in_another_frame(tmp_path, capsys, dim, prior, loss):
    text, places = drive(dim, prior)
    path = in_its_own_frame(tmp_path / "graph", text)
    assert main(["solve", path, "-o", path, "--loss", loss, "--json", "-q"]) == 0
    assert json.loads(capsys.readouterr().out)["init"] == "aligned"
    np.testing.assert_allclose(th.io.read(path).poses[:, :dim], places, 0, 1e-4)


@pytest.mark.parametrize("held", [False, True])
def test_priors_that_a_loss_ignores_are_reported(tmp_path, capsys, held):
    with pytest.warns(th.io.DataWarning):
        path = in_its_own_frame(tmp_path / "graph", drive(2, "EDGE_PRIOR_SE2_XY")[0] + "FIX 0\n" * held)
    assert main(["solve", path, "--loss", "tukey", "-q"]) == 0
    assert ("4 of 4 positions end beyond" in capsys.readouterr().err) == held
