"""The Gaussian priors that stand in a window for the costs outside it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from solver import _engine as engine
from solver import _sparse as sparse
from solver.core import Array, LinearPrior
from solver.core._marginalization import in_bands
from solver.core._planning.grouping import group
from solver.core._prior_chart import Run, carries, is_pose, space_of
from solver.core._prior_roles import roles_of, staying
from solver.core.array import specimen
from solver.core.information import _vanishing
from solver.geometry import Variable

from .forms import Form, array_of
from .window import Key, Pool, Rows, Table, Window, rows_at

_ROLES_AT = 3  # Among the data of a prior's table: its matrix, offset, point, roles and weight.
_SHARED = 48  # Coordinates. Independent scenes share a prior up to about this size, which takes no longer to make.
_OUTGROWN = 3  # Times a dense prior's entries. Padding alone can more than double those.


def _padded(count: int) -> int:
    """How many unknowns a prior over `count` is padded to. A short prior takes much less time to run than to trace, so
    short ones have the fewest shapes: 1, 4, 8, 16, 24, 32, 48, 64, 96, …"""
    power = 1 << (count - 1).bit_length()
    return next(size for size in (1, 4, 8, 16, power * 3 // 4, power) if count <= size)


class Reference(NamedTuple):
    """The pose from which a prior measures what moves with it, and the covariances that `roles_of` takes."""

    kind: Hashable
    row: int
    covariance: Tensor
    own: Tensor
    earlier: Sequence[tuple[list[int], Tensor]] = ()  # The serials and the roles of the priors that it takes in.


def _element(pool: Pool) -> Any:
    return specimen(array_of(pool.space.empty, pool.values))


def reference_among(
    window: Window, candidates: Iterable[tuple[Hashable, int]], rows: Rows
) -> tuple[Hashable, int] | None:
    """The first of these kinds and rows that is a pose, and could carry another of the unknowns in `rows`.
    A rigid pose comes before any other, such as a gimbal's rotation."""
    elements = {kind: _element(pool) for kind, pool in window.pools.items()}
    for kind, row in sorted(candidates, key=lambda pose: not space_of(elements[pose[0]])):
        others = (elements[other] for other, own in rows.items() if (other, own) != (kind, [row]))
        if is_pose(elements[kind]) and any(carries(elements[kind], other) for other in others):
            return kind, row
    return None


class Priors:
    """Makes tables of priors. Each shape of prior is traced apart, so the unknowns of each kind are padded to one of a
    few counts, with repeats that the matrix ignores. The reference pose is the last of its kind."""

    def __init__(self) -> None:
        self._forms: dict[Hashable, tuple[Hashable, Form]] = {}

    def table(
        self, window: Window, rows: Rows, matrix: Tensor, offset: Tensor, reference: Reference | None
    ) -> tuple[Key, Table]:
        """The key and the table of a `LinearPrior` on these rows of the window's pools, at their values."""
        last = {kind: own[-1] for kind, own in rows.items()} | ({reference.kind: reference.row} if reference else {})
        serials, runs, columns, size, start, end = list[int](), list[Run](), list[int](), matrix.shape[2], 0, None
        for kind, row in last.items():
            pool, own = window.pools[kind], rows.get(kind, [])
            others, dof = [other for other in own if other != row], pool.space.maps.dof
            padded = others + [row] * (_padded(len(others) + 1) - len(others))
            serials += [pool.serials[other] for other in padded]
            runs.append(Run(_element(pool), *[rows_at(pool.values, padded)] * 2))
            # In [A b 0], the last column is the one for padding.
            places = {other: range(start + k * dof, start + (k + 1) * dof) for k, other in enumerate(own)}
            for other in (*others, *[None] * (len(padded) - len(others) - 1), row):
                columns += places.get(other, [size + 1] * dof)  # type: ignore[arg-type]
            start += len(own) * dof
            end = len(serials) - 1 if reference and kind == reference.kind else end
        index = engine.to_device(np.array([*columns, size]), matrix)
        system = pad(torch.cat([matrix, offset[:, :, None]], dim=2), (0, 1)).index_select(2, index)
        roles, bands = matrix.new_zeros(1, len(serials)), in_bands(system)
        if reference is not None and end is not None:
            covariance = pad(reference.covariance, (0, 0, 0, 2)).index_select(1, index[:-1])
            now = {serial: k for k, serial in enumerate(serials)}
            earlier = [staying(*pair, now) for pair in reference.earlier]
            roles = roles_of(runs, end, system[..., :-1], covariance, reference.own, earlier)
        if (shape := (end, *zip(last, [run.points.shape[1] for run in runs]))) not in self._forms:
            variables = [run.kind._result(x) for run in runs for x in run.points.detach().unbind(1)]
            prior = LinearPrior(variables, Array(Variable, bands[..., :-1]), Array(Variable, bands[..., -1]), "prior")
            prior._reference, prior._inferred = end, True
            (members,) = group([(prior, None)], ())
            self._forms[shape] = members.key, Form.of(members, [False] * 5, "prior")
        (key, form), count = self._forms[shape], bands.shape[1]
        point = torch.cat([run.points.flatten(1) for run in runs], dim=1)
        shared = [x[:, None].expand(-1, count, -1) for x in (point, roles, bands.new_ones(1, 1))]
        data = tuple([x.contiguous() for x in (bands[..., :-1], bands[..., -1], *shared)])
        return Key((key,)), Table(form, np.array(serials)[None].repeat(count, 0), ["prior"] * count, data)

    def marginalized(
        self,
        window: Window,
        problem: engine.Problem,
        cliques: Sequence[tuple[np.ndarray, engine.Clique]],
        leaving: np.ndarray,
    ) -> Window:
        """Without the `leaving` blocks, and with priors in place of their `cliques_of`. `problem` is the window's."""
        replaced: dict[int, np.ndarray] = {}
        for _, clique in cliques:
            replaced |= {g: np.append(own, replaced.get(g, own[:0])) for g, own in clique.instances.items()}
        rest, starts, like = window.without(leaving, replaced), window.starts, window.values[0]
        for scene, clique in cliques:
            if len(blocks := clique.blocks[clique.stays]):
                by_pool = zip(window.pools, np.split(blocks, blocks.searchsorted(starts[1:-1])), starts)
                rows = {kind: (own - start).tolist() for kind, own, start in by_pool if len(own)}
                reference = _next_to_leave(window, problem, rows, scene & ~leaving, clique)
                rest = rest.with_table(
                    *self.table(window, rows, *clique.eliminated(like.dtype, _vanishing(like)), reference)
                )
        return rest


def cliques_of(window: Window, problem: engine.Problem, leaving: np.ndarray) -> list[tuple[np.ndarray, engine.Clique]]:
    """Each scene, and the costs that its prior replaces. Those include the earlier priors on no other unknowns than its
    own. One on a calibration alone touches nothing that leaves, and would otherwise stay for good beside the next."""
    pattern, cliques = problem.plan.pattern, []
    going, kept = engine.touching(pattern, leaving), np.array(window.column(lambda pool: pool.times)) == math.inf
    spare = [_is_prior(table.form) & ~mask for table, mask in zip(window.tables.values(), going)]
    for scene in _scenes(pattern, _touched(pattern, going), leaving, kept):
        own = engine.touching(pattern, leaving & scene)
        outside = engine.touching(pattern, ~_widened(window, pattern, _touched(pattern, own), spare, kept))
        taken = [costs | (priors & ~beyond) for costs, priors, beyond in zip(own, spare, outside)]
        spare = [priors & ~costs for priors, costs in zip(spare, taken)]
        cliques.append((scene, engine.Clique.at(problem, window.values, leaving & scene, taken)))
    return cliques


def _is_prior(form: Form) -> bool:
    """Whether marginalising has made these costs."""
    return isinstance(form.template, LinearPrior) and form.template._inferred


def _touched(pattern: sparse.Pattern, costs: list[np.ndarray]) -> np.ndarray:
    """A mask of the blocks that some costs touch, given a mask over each group."""
    touched = np.zeros(len(pattern.block_sizes), bool)
    for blocks, mask in zip(pattern.groups, costs):
        touched[blocks[mask]] = True
    return touched


def _widened(
    window: Window, pattern: sparse.Pattern, near: np.ndarray, priors: list[np.ndarray], kept: np.ndarray
) -> np.ndarray:
    """`near`, with the blocks of the `priors` on `kept` ones alone, if those priors have outgrown one dense prior."""
    lasting = [a & ~b for a, b in zip(priors, engine.touching(pattern, ~kept))]
    stored = sum(mask.sum() * t.data[0][0, 0].numel() for t, mask in zip(window.tables.values(), lasting) if mask.any())
    wider = near | _touched(pattern, lasting)
    return wider if stored > _OUTGROWN * pattern.block_sizes[wider].sum() ** 2 else near


def _scenes(pattern: sparse.Pattern, near: np.ndarray, leaving: np.ndarray, kept: np.ndarray) -> list[np.ndarray]:
    """A mask over the blocks for each prior. One over independent scenes, such as a tracker's targets, would be dense,
    and tie them together for good. What is kept for good belongs to every scene, and joins none. `near` marks the
    blocks of the costs that touch a leaving one."""
    staying = near & ~leaving
    if pattern.block_sizes[staying].sum() <= _SHARED:
        return [np.ones(len(pattern.block_sizes), bool)]
    pairs = np.transpose(sparse.block_graph(pattern).nonzero())
    labels = sparse.components(len(kept), pairs[~kept[pairs].any(1)])
    sizes = np.bincount(labels[staying], pattern.block_sizes[staying] * ~kept[staying], labels.max() + 1)
    # With the largest first, no scene that fills a prior takes in another.
    order, priors = np.argsort(-sizes, kind="stable"), np.empty_like(sizes)
    priors[order] = (sizes[order].cumsum() - sizes[order]) // _SHARED
    return [(priors[labels] == prior) | kept for prior in np.unique(priors[labels[near & leaving]])]


def _next_to_leave(
    window: Window, problem: engine.Problem, rows: Rows, stays: np.ndarray, clique: engine.Clique
) -> Reference | None:
    """The next pose to leave among the blocks that `stays` marks. It has settled the most, and is no calibration. It
    need not be in the prior, and often only the costs that stay tie it to the landmarks. So the covariance is the
    whole window's."""
    candidates = []
    for (kind, pool), start in zip(window.pools.items(), window.starts):
        staying = np.flatnonzero(stays[start : start + len(pool.serials)])[::-1].tolist()
        if staying:
            candidates.append((kind, min(staying, key=pool.times.__getitem__)))
    candidates.sort(key=lambda pose: window.pools[pose[0]].times[pose[1]])
    if (pose := reference_among(window, candidates, rows)) is None:
        return None
    parts = [window.coordinates(kind, own).ravel() for kind, own in (*rows.items(), (pose[0], [pose[1]]))]
    covariances = engine.damped_covariance(problem, window.values, np.concatenate(parts[:-1]), parts[-1])
    earlier = []
    for g, (form, serials, _, data) in enumerate(window.tables.values()):
        if g in clique.instances and _is_prior(form):
            bands = {tuple(serials[k].tolist()): k for k in clique.instances[g]}  # Those of one prior are alike.
            earlier += [(list(unknowns), data[_ROLES_AT][:, k]) for unknowns, k in bands.items()]
    return Reference(*pose, *covariances, earlier)
