import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close

import solver as th
from solver.embodied import Collision2D, EffectorObjectContactPlanar, SignedDistanceField2D
from tests.embodied.cases import F64, objective_of


def row(*values):
    return torch.tensor([values], dtype=F64)


def sampled(function, rows=5, cols=9):
    """A field over [−1, 3] × [−1, 1], as origin, data and cell size."""
    y, x = torch.meshgrid(*(torch.arange(n, dtype=F64) / 2 - 1 for n in (rows, cols)), indexing="ij")
    return row(-1, -1), function(x, y)[None], 0.5


def field(function, **options):
    origin, data, cell_size = sampled(function)
    return SignedDistanceField2D(origin, cell_size, data, **options)


@given(st.floats(-1, 2.99), st.floats(-1, 0.99))
def test_a_bilinear_function_is_interpolated_exactly(x, y):
    distance, gradient = field(lambda x, y: 1 + 2 * x - 3 * y + x * y).signed_distance(row([x], [y]))
    assert_close(distance, row(1 + 2 * x - 3 * y + x * y))
    assert_close(gradient, row([2 + y, x - 3]))


def test_edges_outside_and_nan():
    sdf = field(lambda x, y: x + y, sdf_boundary_value=0.1)
    points = row([3, -1, 3.01, 0, math.inf, math.nan], [1, -1, 0, -1.01, 0, 0])
    distance, gradient = sdf.signed_distance(points)
    assert_close(distance, row(4, -2, 0.1, 0.1, 0.1, math.nan), rtol=0, atol=0, equal_nan=True)
    assert not gradient[0, 2:5].any()
    assert_close(sdf.convert_points_to_cell(points[..., :3]), (row(4, 0, 2), row(8, 0, 8.02), row(0, 0, 1).bool()))


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@given(st.floats(-100, 100), st.floats(0.01, 2), st.integers(2, 300))
def test_the_last_grid_line_is_inside(dtype, origin, size, lines):
    sdf = SignedDistanceField2D(row(origin, origin).to(dtype), size, torch.ones(1, lines, lines, dtype=dtype))
    corner, beyond = origin + size * (lines - 1), origin + size * (lines - 0.9)
    points = row([corner, corner, beyond], [corner, beyond, corner]).to(dtype)
    assert sdf.signed_distance(points)[0].tolist() == [[1, 0, 0]]


def test_each_batch_element_reads_its_own_grid():
    sdf = SignedDistanceField2D(th.Point2(), 1, torch.arange(3.0).view(3, 1, 1).expand(3, 2, 2))
    assert_close(sdf.signed_distance(torch.rand(1, 2, 4))[0], torch.arange(3.0)[:, None].expand(3, 4))


def test_occupancy_maps_match_a_search_over_all_cells():
    occupancy, sizes = torch.rand(3, 6, 7), row(0.5, 1, 2).T
    data = SignedDistanceField2D(row(0, 0), sizes, occupancy_map=occupancy).sdf_data.tensor
    cells = torch.cartesian_prod(torch.arange(6), torch.arange(7)).double()
    for found, occupied, size in zip(data, occupancy.flatten(1) > 0.75, sizes):
        to_occupied, to_free = (torch.cdist(cells, cells[mask]).amin(1) for mask in (occupied, ~occupied))
        assert_close(found.flatten(), size * (to_occupied - to_free))


@pytest.mark.parametrize(("level", "expected"), [(0.0, 0.6), (0.75, 0.6), (1.0, -0.6)])
def test_uniform_maps(level, expected):
    sdf = SignedDistanceField2D(row(0, 0), 0.1, occupancy_map=torch.full((1, 2, 3), level))
    assert_close(sdf.sdf_data.tensor, torch.full((1, 2, 3), expected, dtype=F64), rtol=1e-15, atol=0)


def test_update_data_and_to():
    sdf = field(lambda x, y: x)
    sdf.update_data(*sampled(lambda x, y: 2 * x, cols=20))
    sdf.to(torch.float32)
    assert_close(sdf.signed_distance(torch.tensor([[[7.0], [0]]]))[0], torch.tensor([[14.0]]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((row(0, 0), 1.0), "exactly one"),
        ((row(0, 0), 1.0, torch.ones(1, 2, 2), torch.ones(1, 2, 2)), "exactly one"),
        ((row(0, 0, 0), 1.0, torch.ones(1, 2, 2)), "origin"),
        ((row(0, 0), 0.0, torch.ones(1, 2, 2)), "cell size .* positive"),
        ((row(0, 0), 1.0, torch.ones(2, 2)), r"sdf_data .* \(B, rows, cols\)"),
        ((row(0, 0), 1.0, torch.ones(1, 2, 2, dtype=torch.long)), "floating-point"),
        ((row(0, 0), 1.0, None, torch.ones(2, 2)), "occupancy_map"),
    ],
)
def test_faulty_fields_are_explained(arguments, message):
    with pytest.raises(ValueError, match=message):
        SignedDistanceField2D(*arguments)


def test_points_have_their_coordinates_on_axis_1():
    with pytest.raises(ValueError, match=r"\(B, 2, P\)"):
        field(lambda x, y: x).signed_distance(torch.zeros(1, 5, 2))


def test_collision_and_contact_values():
    wall, weight = sampled(lambda x, y: x), th.ScaleCostWeight(1.0)
    poses = th.SE2(torch.tensor([[-0.2, 0, 1], [0.1, 0.5, 2], [0.9, 0, 3]], dtype=F64))
    for pose in (poses, poses.xy()):
        assert_close(Collision2D(pose, *wall, 0.3, weight).error(), row(0.5, 0.2, 0).T)
    obj = th.SE2(row(0, -0.25, math.pi / 2))
    assert_close(EffectorObjectContactPlanar(obj, poses, *wall, 0.3, weight).error(), row(0.05, 0.45, 0.05).T)


def test_exact_contact_keeps_its_jacobian():
    poses = th.SE2(dtype=F64), th.SE2(row(0.25, 0, 0))
    cost = EffectorObjectContactPlanar(*poses, *sampled(lambda x, y: x), 0.25, th.ScaleCostWeight(1.0))
    assert_close(cost.jacobians(), ([row([-1, 0, 0]), row([1, 0, 0])], row(0)))


def test_sdf_and_its_cost_stay_in_step():
    origin, data, size = sampled(lambda x, y: x)
    grid, point = th.Variable(data, name="grid"), th.Point2(row(0.5, 0))
    cost = Collision2D(point, origin, grid, size, 10.0, th.ScaleCostWeight(1.0))
    objective, sdf = objective_of([cost]), cost.sdf

    def check(distance):
        assert_close(sdf.signed_distance(point.tensor[:, :, None])[0], row(distance))
        assert_close(objective.error(), row(10 - distance))

    check(0.5)
    objective.update({"grid": 2 * data})
    check(1.0)
    cost.set_aux_var_at(1, th.Variable(3 * data))
    check(1.5)
    sdf.update_data(*sampled(lambda x, y: 4 * x, cols=12))
    check(2.0)
    point.update(row(100, 0))
    sdf.sdf_boundary_value = 7.0
    check(7.0)


@pytest.mark.parametrize("as_array", [False, True])
def test_a_shared_grid_is_never_copied_for_each_cost(as_array):
    count = 200
    origin, data, size = sampled(lambda x, y: x, rows=100, cols=100)
    grid, start, weight = th.Variable(data.requires_grad_()), torch.rand(2, count, 2, dtype=F64), th.ScaleCostWeight(1)
    points = [th.Array(th.Point2, start)] if as_array else [th.Point2(x) for x in start.unbind(1)]
    objective = objective_of(
        cost for p in points for cost in (Collision2D(p, origin, grid, size, 2, weight), th.Local(p, p.copy(), weight))
    )
    optimizer = th.GaussNewton(objective, max_iterations=2)
    assert f"{count} x Collision2D" in optimizer.explain()
    assert "eager" not in optimizer.explain()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        values, _ = th.TheseusLayer(optimizer).forward({}, {"backward_mode": "implicit"})
        x = torch.stack([values[p.name] for p in points], dim=1).reshape(start.shape)[..., 0]
        x.sum().backward()
    assert max(event.self_cpu_memory_usage for event in profiler.events()) < 4 * data.nbytes
    # Each point settles half-way to the margin, so raising the whole field by ε moves each by −ε/2.
    assert_close(x, (start[..., 0] + 2) / 2)
    assert_close(data.grad.sum().item(), -count * 1.0)
