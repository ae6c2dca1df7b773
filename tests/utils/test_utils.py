import pstats

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import solver as th
from solver import utils

F64 = torch.float64


def test_check_jacobians_tells_right_from_wrong():
    class Doubled(th.Local):
        def jacobians(self):
            jacobians, error = super().jacobians()
            return [2 * J for J in jacobians], error

    pose, weight = th.SE3.rand(3, dtype=F64), th.ScaleCostWeight(1.0)
    before = pose.tensor.clone()
    utils.check_jacobians(th.Local(pose, pose.copy(), weight), num_checks=2, tol=1e-9)
    with pytest.raises(RuntimeError, match=pose.name):
        utils.check_jacobians(Doubled(pose, pose.copy(), weight))
    assert torch.equal(pose.tensor, before)


def test_check_jacobians_keeps_integer_data():
    seen, places = [], th.Variable(torch.tensor([[0, 2]]))

    def chosen(optim_vars, aux_vars):
        seen.append(aux_vars[0].tensor.tolist())
        return optim_vars[0].tensor.gather(1, aux_vars[0].tensor)

    utils.check_jacobians(th.AutoDiffCostFunction([th.Vector(3)], chosen, 2, aux_vars=[places]))
    assert seen and all(found == [[0, 2]] for found in seen)


@pytest.mark.parametrize("group", [th.SO2, th.SE2, th.SO3, th.SE3, th.Point3])
def test_numeric_jacobian_of_composition(group):
    a, b = group.rand(1, dtype=F64), group.rand(3, dtype=F64)
    found = utils.numeric_jacobian(lambda x: x[0].compose(x[1]), [a, b])
    assert_close(found, [b.inverse().adjoint(), torch.eye(a.dof(), dtype=F64).expand(3, -1, -1)])


def test_numeric_jacobian_into_another_space():
    x, result = th.Vector.rand(2, 3, dtype=F64), th.Vector(1, dtype=F64)

    def square(arguments):
        result.update(arguments[0].tensor.square().sum(1, keepdim=True))
        return result

    assert_close(utils.numeric_jacobian(square, [x], function_dim=1), [2 * x.tensor[:, None]])
    with pytest.raises(ValueError, match="function_dim is 2"):
        utils.numeric_jacobian(square, [x], function_dim=2)
    with pytest.raises(ValueError, match="th.Vector"):
        utils.numeric_jacobian(lambda arguments: arguments[0].tensor, [x])


@given(st.lists(st.floats(-3, 3) | st.integers(-3, 3), min_size=1, max_size=5))
def test_numeric_grad(values):
    x = np.array(values)
    np.testing.assert_allclose(utils.numeric_grad(lambda x: np.sin(x).sum())(x), np.cos(x), rtol=0, atol=1e-8)


def test_numeric_grad_takes_one_point():
    with pytest.raises(ValueError, match="1-D"):
        utils.numeric_grad(np.sum)(np.ones((2, 2)))


@pytest.mark.parametrize(("name", "activation"), [("relu", nn.ReLU), ("elu", nn.ELU), ("tanh", nn.Tanh)])
def test_build_mlp(name, activation):
    network = utils.build_mlp(2, 5, 3, 2, name)
    assert [type(layer) for layer in network] == [nn.Linear, activation, nn.Linear, activation, nn.Linear]
    assert [layer.weight.shape for layer in network[::2]] == [(5, 2), (5, 5), (3, 5)]


def test_build_mlp_edge_cases():
    assert [layer.weight.shape for layer in utils.build_mlp(2, 5, 3, 0)] == [(3, 2)]
    with pytest.raises(NotImplementedError, match="gelu"):
        utils.build_mlp(2, 5, 3, 1, "gelu")
    with pytest.raises(ValueError, match="hidden_depth"):
        utils.build_mlp(2, 5, 3, -1)


def test_gather_from_rows_cols():
    matrix, rows, cols = torch.rand(2, 3, 4), torch.randint(3, (2, 5)), torch.randint(4, (2, 5))
    expected = [[matrix[b, i, j].item() for i, j in zip(rows[b], cols[b])] for b in range(2)]
    assert utils.gather_from_rows_cols(matrix, rows, cols).tolist() == expected
    with pytest.raises(ValueError, match=r"\(B, P\)"):
        utils.gather_from_rows_cols(matrix, rows[0], cols[0])


def test_timer(monkeypatch):
    ticks = iter([0, 1, 10, 12, 20, 23, 30, 34])
    monkeypatch.setattr(utils.Timer, "_now", lambda self: next(ticks))
    with utils.Timer("cpu") as timer:
        pass
    assert (timer.elapsed_time, timer.stats()) == (1, {})
    with timer("a"):
        pass
    with timer("a", deactivate=True):
        pass
    timer.start("b", deactivate=True).end()
    timer.start("b").end()
    with timer:
        pass
    assert (timer.elapsed_time, timer.stats()) == (4, {"a": [2], "b": [3, 4]})
    with pytest.raises(RuntimeError, match="not running"):
        timer.end()


@pytest.mark.parametrize("active", [True, False])
def test_an_inactive_timer_measures_nothing(active):
    with utils.Timer(None, active)("a") as timer:
        pass
    assert timer.stats() == ({"a": [timer.elapsed_time]} if active else {})


@pytest.mark.parametrize("active", [True, False])
def test_profiler(active, tmp_path, capsys):
    profiler, path = utils.Profiler(active), tmp_path / "profile"
    profiler.enable()
    utils.build_mlp(1, 1, 1, 1)
    profiler.disable()
    profiler.create_stats()
    profiler.print()
    profiler.dump_stats(path)
    assert ("build_mlp" in capsys.readouterr().out) == path.exists() == active
    if active:
        assert "build_mlp" in pstats.Stats(str(path)).get_stats_profile().func_profiles
