"""Look-ups at computed positions equal torch's, with their derivatives, and read their tables in place."""

import itertools
import math

import pytest
import torch
from torch.nn import functional

from solver._program import Unsupported

from .compare import needs_extension, random, trace_of

pytestmark = needs_extension
F32, F64 = torch.float32, torch.float64


def native(function, x, *tables, in_place=True):
    """The function as a program of the rows of x, each of which is one instance."""
    trace = trace_of(function, x[0], *tables)
    assert bool(trace.tables) == in_place
    program = trace.compile(trace.outputs)

    def run(x, *tables):
        operands = [x[None], *(table[None, None].to(x.dtype) for table in tables)]
        return program(operands, [None] * len(operands), 1, len(x))[0][0]

    return run


def assert_equals_torch(function, x, *tables, in_place=True):
    """In values, and in gradients to the positions and the tables."""
    found = []
    for run in (
        native(function, x, *tables, in_place=in_place),
        lambda x, *t: torch.stack([function(r, *t) for r in x]),
    ):
        leaves = [t.clone().requires_grad_(t.is_floating_point()) for t in (x, *tables)]
        y = run(*leaves).to(x.dtype)
        loss = (y * random(*y.shape, seed=5)).sum() + 0 * leaves[0].sum()
        found.append([y, *torch.autograd.grad(loss, [t for t in leaves if t.requires_grad], materialize_grads=True)])
    torch.testing.assert_close(*found, rtol=1e-11, atol=1e-11)


def sampler(**options):
    return lambda x, image: functional.grid_sample(image, x.reshape(*[1] * (image.ndim - 1), -1), **options).flatten()


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(
    ("mode", "sizes"),
    [("bilinear", (5, 4)), ("bilinear", (1, 2)), ("bilinear", (3, 4, 5)), ("nearest", (5, 4)), ("bicubic", (5, 4))],
)
def test_grid_sample(mode, sizes, padding_mode, align_corners):
    ties = torch.tensor(list(itertools.product([-3, -1.25, -1, -0.75, 0, 0.5, 1, 2], repeat=2)), dtype=F64)
    x = torch.cat([1.5 * random(40, len(sizes)), ties[:, [0, 1, 0][: len(sizes)]]])
    function = sampler(mode=mode, padding_mode=padding_mode, align_corners=align_corners)
    assert_equals_torch(function, x, random(1, 2, *sizes, seed=1))


def cell(x, size):
    return (x.abs() * size).long().clamp(max=size - 1)


INDEXING = {
    "rows": lambda x, t: t[cell(x, 4)] * x[0],
    "from the end": lambda x, t: t[-1 - cell(x[:1], 4)],
    "neighbouring axes": lambda x, t: t[:, cell(x, 5), cell(x.flip(0), 3)],
    "separated axes": lambda x, t: t[cell(x, 4)[:, None], :, cell(x, 3)],
    "middle axis": lambda x, t: t[:, cell(x, 5)[None]],
    "beside a constant": lambda x, t: t[torch.tensor([3, -4]), cell(x, 5)],
    "beside a mask": lambda x, t: t[torch.tensor([True, False, True, False]), cell(x, 5)],
    "a view": lambda x, t: t.permute(2, 0, 1)[1:, ::2, 2].unbind(0)[1][cell(x, 2)],
    "a copy": lambda x, t: t.permute(2, 0, 1).reshape(3, -1).contiguous()[:, cell(x, 20)],
    "detached": lambda x, t: t.detach()[cell(x, 4)] * t[cell(x, 2)],
    "also used whole": lambda x, t: t[cell(x, 4)] * t.sum() + t[0, 1] + t.new_ones(1),
    "twice": lambda x, t: t[1, cell(t[cell(x, 4), 0, 0], 5)],
    "a picked image": lambda x, t: sampler(align_corners=True)(x, t[None, -1 - cell(x[:1], 4)]),
    "picked twice": lambda x, t: t.index_select(2, cell(x[:1], 3))[cell(x[1:], 4), :, torch.tensor([0])][0, cell(x, 5)],
    "a picked lane": lambda x, t: (t[cell(x[:1], 4), :, :2][0] - x).norm(dim=1).min(0).values,
    "index_select": lambda x, t: t.index_select(-2, cell(x, 5)),
    "gather": lambda x, t: t.gather(1, cell(x, 5).expand(3, 4, 2)),
    "take_along_dim": lambda x, t: t[0].take_along_dim(cell(x, 5)[:, None], 0),
    "embedding": lambda x, t: functional.embedding(cell(x, 5), t[2], padding_idx=1),
}
AMONG_NODES = {
    "computed": lambda x, t: (t * x[0]).sin()[cell(x, 4), :, cell(x, 3)],
    "written": lambda x, t: t.clone().mul_(2)[cell(x, 4)],
    "strides cannot": lambda x, t: t.permute(1, 0, 2).reshape(-1)[cell(x, 60)],
    "constant": lambda x, t: torch.tensor([3, 1, 2])[cell(x, 3)] * x,
    "unknowns": lambda x, t: x[x.argmax()[None]],
    "sampled": lambda x, t: sampler(align_corners=False)(x, 2 * t[None]),
}


@pytest.mark.parametrize("name", INDEXING | AMONG_NODES)
def test_indexing(name):
    function = (INDEXING | AMONG_NODES)[name]
    assert_equals_torch(function, 0.5 * random(20, 2), random(4, 5, 3, seed=1), in_place=name in INDEXING)


@pytest.mark.parametrize("size", [2, 7, 8, 1000])
@pytest.mark.parametrize("right", [False, True])
def test_searchsorted(size, right):
    knots = (2 * random(2, size)).round().sort().values
    x = torch.cat([3 * random(10, 2), random(10, 2).round(), torch.tensor([[math.nan, math.inf], [-math.inf, 0]])])
    for function in (
        lambda x, t: torch.searchsorted(t, x[:, None], right=right),
        lambda x, t: torch.searchsorted(t[1], x, side="right" if right else "left"),
        lambda x, t: torch.bucketize(x, t[0], right=right),
    ):
        assert native(function, x, knots)(x, knots).tolist() == [function(row, knots).tolist() for row in x]


NEAREST = {
    "cdist": lambda x, t: t[torch.cdist(x[None], t).argmin(1)] * x,
    "cdist, batched": lambda x, t: torch.cdist(torch.stack([x, -x])[None], t[None]).argmin(-1),
    "cdist, table first": lambda x, t: torch.cdist(t, x[None])[:, 0].argmin(),
    "squares": lambda x, t: (t - x).square().sum(-1).argmin(),
    "products": lambda x, t: (lambda d: (d * d).sum(2).sqrt())(torch.stack([x, -x])[:, None] - t).argmin(1, True),
    "columns": lambda x, t: ((t.T - x[:, None]) ** 2).sum(0).min(0).values,
    "norm": lambda x, t: sum((t[5:] - x).norm(dim=1).min(0)),
    "one coordinate": lambda x, t: (t[:, 0] - x[0]).abs().argmin(),
}


@pytest.mark.parametrize("width", [2, 3])
@pytest.mark.parametrize("name", NEAREST)
def test_nearest_row(name, width):
    table, x = (3 * random(1200, width, seed=1)).round(), torch.cat([random(9, width), random(12, width).round() + 0.5])
    assert_equals_torch(NEAREST[name], x, table)
    trace = trace_of(NEAREST[name], x[0], table)
    assert trace.compile(trace.outputs).size < 100


def test_the_nearest_row_is_torchs_on_mirrored_rows_and_nan_with_a_table_for_each_instance():
    trace = trace_of(NEAREST["squares"], torch.zeros(2), torch.zeros(4, 2))
    program, x = trace.compile(trace.outputs), random(70, 1, dtype=F32).repeat(1, 2)
    tables = random(70, 2, 2, dtype=F32, seed=1)
    tables = torch.cat([tables, tables.flip(2)], 1)
    x[3], tables[5, 2:, 0] = math.nan, math.nan
    for own in (tables, tables[:1], tables[5:6]):
        expected = (own - x[:, None]).square().sum(2).argmin(1)
        assert program([x[None], own[None]], [None, None], 1, 70)[0][0].tolist() == expected.tolist()


def test_distances_that_are_also_used_otherwise_are_kept():
    def function(x, t):
        distances = (t - x).square().sum(1)
        return t[distances.argmin()[None]] * distances.mean()

    assert_equals_torch(function, random(5, 2), random(30, 2, seed=1))


def test_a_point_that_is_overwritten_after_its_distances_is_searched_as_it_was():
    def function(x, t):
        distances = (t - (x := x.clone())).square().sum(1)
        x.neg_()
        return distances.argmin()

    assert_equals_torch(function, random(5, 2), random(30, 2, seed=1), in_place=False)


def test_an_image_that_is_picked_from_a_stack_is_not_copied():
    def function(x, images):
        return sampler(align_corners=True)(x, images[cell(x[:1], 3)])

    x, images = random(9, 2), random(3, 1, 300, 300, seed=1)
    assert_equals_torch(function, x, images)


def test_second_derivatives_match_finite_differences():
    x, image = (0.8 * random(3, 2)).requires_grad_(), random(1, 2, 3, 4, seed=1).requires_grad_()
    run = native(lambda x, t: sampler(align_corners=False)(x, t).sin() * t[0, 0, 0][cell(x, 4)], x, image)
    assert torch.autograd.gradgradcheck(run, (x, image))


@pytest.mark.parametrize("dtype", [F32, F64])
def test_a_position_that_torch_refuses_gives_nan_even_if_its_entry_is_only_compared(dtype):
    table, x = (
        random(4, dtype=dtype),
        torch.tensor([0, 3, -4, -1, 4, -5, 1e30, math.inf, -math.inf], dtype=dtype)[:, None],
    )
    for function, good in [(lambda x, t: t[x.long()] > 0, 4), (lambda x, t: t.gather(0, x.long()) > 0, 2)]:
        found = native(function, x, table)(x, table)
        assert found[:good].tolist() == function(x[:good, 0], table)[:, None].tolist() and found[good:].isnan().all()


@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_nan_gives_nan_and_adds_nothing_to_the_table(mode, padding_mode):
    x, image = torch.tensor([[0.1, 0.2], [math.nan, 0], [0, math.nan]], dtype=F64), random(1, 1, 3, 3).requires_grad_()
    run = native(sampler(mode=mode, padding_mode=padding_mode, align_corners=True), x, image)
    assert run(x, image).isnan().flatten().tolist() == [False, True, True]
    torch.testing.assert_close(*(torch.autograd.grad(run(rows, image).sum(), image) for rows in (x, x[:1])))


def test_float32_reaches_entries_beyond_its_integers():
    table = torch.zeros(4100, 4100)
    table[-1] = torch.arange(4100)
    x = torch.tensor([[4099.0, column] for column in (1, 2, 3, 4099)])
    y = native(lambda x, t: t[x[:1].long(), x[1:].long()], x, table)(x, table.requires_grad_())
    assert y.flatten().tolist() == x[:, 1].tolist()
    assert torch.autograd.grad(y.sum(), table)[0][-1].nonzero().flatten().tolist() == x[:, 1].tolist()
    with pytest.raises(Unsupported, match="cannot count"):
        trace_of(lambda x, t: t.flatten()[x[:1].long() * 4100 + x[1:].long()], x[0], table)
    with pytest.raises(Unsupported, match="product of integers"):
        trace_of(lambda x, t: t[0, x.long() * 100_003 % 4100], x[0], table)


def test_the_gradient_of_indexed_tables_does_not_depend_on_the_threads():
    function, images = sampler(align_corners=True), random(2, 3, 1, 2, 6, 6, dtype=F32).requires_grad_()
    x, index = 0.6 * random(2, 20_000, 2, dtype=F32), torch.arange(20_000) % 3
    trace, threads, found = trace_of(function, x[0, 0], images[0, 0]), torch.get_num_threads(), []
    try:
        for count in (1, 2):
            torch.set_num_threads(count)
            (y,) = trace.compile(trace.outputs)([x, images], [None, index], 2, len(index))
            found.append(torch.autograd.grad(y.square().sum(), images)[0])
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(*found)
    parts = [functional.grid_sample(images[:, j, 0], x[:, None, j::3], align_corners=True) for j in range(3)]
    (expected,) = torch.autograd.grad(sum(part.square().sum() for part in parts), images)
    torch.testing.assert_close(found[0], expected, rtol=1e-4, atol=1e-2)
