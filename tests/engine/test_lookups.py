"""Objectives that look tables up run natively, and give what torch gives on the eager path."""

import math

import pytest
import torch
from torch.nn import functional

import solver as th
from tests.program.compare import needs_extension, random

pytestmark = needs_extension
F64 = torch.float64
MODES = [{"backward_mode": mode} for mode in ("unroll", "implicit", "dlm")]
MODES.append({"backward_mode": "truncated", "backward_num_iterations": 2})


def smooth(*shape, size=12, seed=0):
    coarse = random(math.prod(shape), 1, 3, 3, seed=seed)
    return functional.interpolate(coarse, size=size, mode="bicubic").view(*shape, size, size)


def difference(unknowns, known):
    place, wanted, image = known
    grid = (place.tensor + unknowns[0].tensor)[:, None, None]
    return functional.grid_sample(image.tensor, grid, align_corners=True)[:, :, 0, 0] - wanted.tensor


def aligner(native=True, dtype=F64):
    """Each residual samples one of a few images."""

    def array(name, *shape):
        return th.Array(th.Variable, torch.zeros(1, 0, *shape, dtype=dtype), name)

    j, k = th.Index([], "j"), th.Index([], "k")
    known = [array("places", 2)[k], array("wanted", 2)[k], array("images", 2, 12, 12)[j]]
    shift, weight = th.Vector(2, name="shift", dtype=dtype), th.ScaleCostWeight(array("weights", 1)[k])
    objective = th.Objective(dtype=dtype, native=native)
    objective.add(th.AutoDiffCostFunction([shift], difference, 2, weight, aux_vars=known))
    return th.TheseusLayer(th.GaussNewton(objective, max_iterations=6, abs_err_tolerance=0, rel_err_tolerance=0))


def inputs(count=15, batch=2, size=12):
    images, places, j = smooth(batch, 3, 2, size=size), 0.3 * random(batch, count, 2, seed=1), torch.arange(count) % 3
    seen = functional.grid_sample(images.flatten(1, 2), places[:, None] + 0.05, align_corners=True)
    wanted = seen.view(batch, 3, 2, count)[:, j, :, torch.arange(count)].transpose(0, 1)
    return {
        "shift": torch.zeros(batch, 2, dtype=F64),
        "images": images,
        "places": places,
        "wanted": wanted + 0.02 * random(batch, count, 2, seed=2),
        "weights": torch.ones(batch, count, 1, dtype=F64),
        "j": j,
        "k": torch.arange(count),
    }


def solved(layer, given, options):
    given = given | {name: given[name].clone().requires_grad_() for name in ("images", "places")}
    shift = layer(given, options)[0]["shift"]
    return shift, *torch.autograd.grad(shift.sin().sum(), [given["images"], given["places"]])


def padded(given):
    given["weights"][0, :4], given["weights"][1, 2::3] = 0, 0
    given["places"][0, :4], given["images"][1, 2] = math.nan, math.nan


def own_graphs(given):
    given["j"], given["k"] = given["j"].repeat(2, 1), given["k"].repeat(2, 1)
    given["j"][1, 2::3], given["images"][1, 2], given["weights"][0, 0] = -1, math.nan, 0


@pytest.mark.parametrize("options", MODES, ids=lambda options: options["backward_mode"])
@pytest.mark.parametrize("change", [lambda given: None, padded, own_graphs], ids=["plain", "padded", "own graphs"])
def test_images_by_index(change, options):
    change(given := inputs())
    layer = aligner()
    found = solved(layer, given, options)
    assert "native" in layer.optimizer.explain()
    torch.testing.assert_close(found, solved(aligner(native=False), given, options), rtol=1e-7, atol=1e-8)
    assert found[1].abs().max() > 1e-3
    with torch.no_grad():
        torch.testing.assert_close(layer(given)[0]["shift"], found[0])


def test_float32_has_the_implicit_gradient_of_float64():
    single = {name: x.float() if x.is_floating_point() else x for name, x in inputs().items()}
    found, expected = solved(aligner(dtype=torch.float32), single, MODES[1]), solved(aligner(), inputs(), MODES[1])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5, check_dtype=False)


@pytest.mark.parametrize("options", MODES[:2], ids=lambda options: options["backward_mode"])
@pytest.mark.parametrize("change", [padded, own_graphs])
def test_no_tensor_holds_an_image_for_each_residual(change, options):
    change(given := inputs(count=600, size=64))
    with torch.profiler.profile(profile_memory=True) as profile:
        solved(aligner(), given, options)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 4 * given["images"].nbytes


def test_one_layer_takes_tables_of_any_size():
    layer = aligner()
    for size in (6, 24, 6):
        given = inputs(size=size)
        torch.testing.assert_close(solved(layer, given, {}), solved(aligner(native=False), given, {}))
        assert "native" in layer.optimizer.explain()


def test_a_distance_field_may_change_its_size():
    """Built-in costs are traced once in a process, so the trace must go by the grid's shape."""
    point, grid = th.Point2(torch.tensor([[1.5, 2.25]], dtype=F64)), th.Variable(random(1, 4, 6), "grid")
    objective = th.Objective(dtype=F64)
    objective.add(
        cost := th.eb.Collision2D(point, torch.zeros(1, 2, dtype=F64), grid, 1.0, 9.0, th.ScaleCostWeight(1.0))
    )
    for shape in [(4, 6), (6, 4), (9, 9)]:
        objective.update({"grid": random(1, *shape, seed=1)})
        (linearization := th.DenseLinearization(objective)).linearize()
        torch.testing.assert_close(linearization.b, -cost.error())


@pytest.mark.parametrize("kind", ["built-in", "pure", "plain"])
def test_a_table_may_change_its_size_together_with_the_graph(kind):
    """As on the levels of a pyramid. The grid is a plane, which bilinear interpolation reproduces."""

    def gap(unknowns, known):
        rows, columns = known[0].shape[1:]
        place = 2 * unknowns[0].tensor / torch.tensor([columns - 1, rows - 1]) - 1
        return 99 - functional.grid_sample(known[0].tensor[:, None], place[:, None, None], align_corners=True)[:, 0, 0]

    points, grid = th.Array(th.Point2, random(1, 1, 2), "points"), th.Variable(random(1, 2, 2), "grid")
    objective = th.Objective(dtype=F64)
    if kind == "built-in":
        objective.add(th.eb.Collision2D(points, torch.zeros(1, 2, dtype=F64), grid, 1.0, 99.0, th.ScaleCostWeight(1.0)))
    else:
        objective.add(th.AutoDiffCostFunction([points], gap, 1, aux_vars=[grid], pure=kind == "pure"))
    for count, rows, columns in [(3, 4, 6), (4, 6, 4), (0, 9, 9), (5, 9, 9), (2, 3, 3)]:
        places, plane = 1 + random(1, count, 2).sin(), 3 * torch.arange(rows)[:, None] + torch.arange(columns)
        found = objective.error({"points": places, "grid": plane[None].double()}, also_update=True)
        torch.testing.assert_close(found, 99 - places[..., 0] - 3 * places[..., 1])


def test_a_large_batch_follows_a_captured_lane():
    t = torch.linspace(0, 6, 1200, dtype=F64)
    lane, start = torch.stack([t, t.sin()], 1).requires_grad_(), 3 + random(1100, 2)

    def gap(unknowns, known):
        x = unknowns[0].tensor
        return x - lane[torch.cdist(x, lane).argmin(1)]

    objective = th.Objective(dtype=F64)
    objective.add(th.AutoDiffCostFunction([th.Vector(2, name="x", dtype=F64)], gap, 2))
    layer, nearest = th.TheseusLayer(th.GaussNewton(objective)), lane[torch.cdist(start, lane).argmin(1)]
    with torch.no_grad():
        torch.testing.assert_close(layer({"x": start})[0]["x"], nearest)
    assert "native" in layer.optimizer.explain()
    found = layer({"x": start}, MODES[1])[0]["x"]
    torch.testing.assert_close(*(torch.autograd.grad(x.sin().sum(), lane) for x in (found, nearest)))


def test_an_index_out_of_range_fails_its_element_alone():
    def gap(unknowns, known):
        return unknowns[0].tensor - known[0].tensor[0, known[1].tensor]

    known = [th.Variable(random(1, 5), "table"), th.Variable(torch.tensor([[1], [-2], [4]]), "position")]
    objective = th.Objective(dtype=F64)
    objective.add(th.AutoDiffCostFunction([th.Vector(1, name="x", dtype=F64)], gap, 1, aux_vars=known))
    layer = th.TheseusLayer(th.GaussNewton(objective))
    layer({"x": torch.zeros(3, 1, dtype=F64)})
    with pytest.warns(Warning, match="is not finite"):
        values, info = layer({"x": torch.zeros(3, 1, dtype=F64), "position": torch.tensor([[1], [5], [-5]])})
    assert (info.status == th.NonlinearOptimizerStatus.FAIL).tolist() == [False, True, False]
    torch.testing.assert_close(values["x"][::2, 0], known[0].tensor[0, [1, 0]])
