import io

import numpy as np
import pytest

import solver as th
from tests.io.samples import SAMPLES, load

pytest.importorskip("matplotlib")


def drawn(figure):
    figure.savefig(io.BytesIO(), format="png", dpi=30)
    return figure.axes


def labelled(ax, label):
    return next(c for c in ax.collections if c.get_label().startswith(label))


def test_graph_draws_each_edge_where_it_is(tmp_path):
    graph = load(tmp_path, SAMPLES["g2o-2d"])
    before, after = drawn(th.plot.graph(graph, graph, rejected=np.arange(7) == 6, title="$\\bad{$ \x1b"))
    np.testing.assert_equal(labelled(after, "rejected").get_segments(), [graph.poses[[1, 4], :2]])
    assert [len(labelled(before, kind).get_segments()) for kind in ("odometry", "loop")] == [5, 2]
    np.testing.assert_equal(labelled(before, "landmarks").get_offsets().data, graph.landmarks)
    with pytest.raises(ValueError, match="mask of 7"):
        th.plot.graph(graph, rejected=np.array([6]))


def test_a_graph_without_vertices_is_drawn_at_its_start(tmp_path):
    (ax,) = drawn(th.plot.graph(load(tmp_path, "EDGE_SE2 0 1 3 4 0 1 0 0 1 0 1\n")))
    np.testing.assert_equal(labelled(ax, "odometry").get_segments(), [[[0, 0], [3, 4]]])


@pytest.mark.parametrize("name", ["toro-3d", "bal", "colmap"])
def test_three_dimensions(tmp_path, name):
    data, flat = load(tmp_path, SAMPLES[name]), th.plot.convergence([1.0]).axes[0]
    draw = th.plot.graph if name == "toro-3d" else th.plot.scene
    (ax,) = drawn(draw(data, title="a_$b"))
    count = 5 if name == "toro-3d" else 8 * len(data.camera_from_world())
    assert len(labelled(ax, "odometry" if name == "toro-3d" else "cameras").get_segments()) == count
    with pytest.raises(ValueError, match="projection='3d'"):
        draw(data, ax=flat)


def test_ellipses_are_turned_into_the_world(tmp_path):
    # Facing 30°, with standard deviations of 2 ahead and 0.5 sideways.
    graph = load(
        tmp_path, f"VERTEX_SE2 0 0 0 {np.pi / 6}\nVERTEX_SE2 1 0 0 {np.pi / 6}\nEDGE_SE2 0 1 0 0 0 0.25 0 0 4 0 1"
    )
    covariance = th.GaussNewton(graph.objective()).covariance("poses")
    shapes = drawn(th.plot.ellipses(graph, covariance, confidence=1 - np.exp(-0.5)))[0].collections[0]
    found = shapes.get_widths()[1], shapes.get_heights()[1], shapes.get_angles()[1] % 180
    np.testing.assert_allclose(found, [4, 1, 30])


def test_convergence_leaves_out_the_padding(tmp_path):
    optimizer = th.LevenbergMarquardt(load(tmp_path, SAMPLES["g2o-2d"]).objective())
    info = optimizer.optimize(track_err_history=True)
    (curve,) = drawn(th.plot.convergence(info))[0].lines
    np.testing.assert_equal(curve.get_ydata(), info.err_history[0, : info.iterations + 1].numpy())
    with pytest.raises(ValueError, match="track_err_history"):
        th.plot.convergence(optimizer.optimize())


def test_sparsity_is_that_of_the_normal_equations(tmp_path):
    objective = load(tmp_path, SAMPLES["bal"]).objective()
    image = drawn(th.plot.sparsity(objective))[0].images[0].get_array()
    np.testing.assert_equal(image.data > 0, th.DenseLinearization(objective).AtA[0].numpy() != 0)
