"""The smoother: add the new costs, solve, and marginalise what has grown old."""

from __future__ import annotations

import copy
import functools
import itertools
import math
import warnings
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from solver import _engine as engine
from solver._messages import caller
from solver._torch import in_backward
from solver._uncompiled import uncompiled
from solver.core import Array, CostFunction
from solver.core._planning.grouping import kind_of
from solver.core.array import owner
from solver.core.registry import Registry
from solver.core.structure import Opaque
from solver.geometry import Variable

from ..options import number
from ..uncertainty import check_pairs, checked_blocks, where_regular
from .arrivals import admitted, listed
from .forms import Space
from .refusals import why_no_covariance, why_refused
from .roster import UNSEEN, Record, Roster
from .state import NotFinite, State, Updater, solver_for
from .window import EMPTY, Pool, Rows, Window, rows_at

V = TypeVar("V", bound=Variable)
Variables = Variable | str | Iterable[Variable | str]

_LAGS_IN_FLOAT32 = 2**20  # At a time of so many lags, float32 rounds by a sixteenth of a lag.
# A time in float64 may be a sum of steps, each of them rounded. So many are allowed for, up to this share of a lag.
_ROUNDINGS, _SHARE_OF_LAG = 512, 1e-4


def _is_float32(time: object) -> bool:
    return str(getattr(time, "dtype", "")).endswith("float32")


class _Warm(engine.LevenbergMarquardt):
    """Starts undamped, since the last estimate is nearly right, and damping would only hold back the soft modes of a
    long path. A poor step brings in the usual damping at once."""

    def start(self, damping: Any) -> Any:
        return super().start(damping)._replace(restart=engine.INITIAL_DAMPING)


@functools.lru_cache(64)
def _options(dtype: torch.dtype, tolerance: float, max_iterations: int) -> engine.MinimizerOptions:
    epsilon = torch.finfo(dtype).eps
    # Below any tolerance, a solve ends where the dtype can resolve no more. At zero it would never end.
    tolerances = engine.Tolerances(0.0, max(tolerance, 16 * epsilon if dtype is torch.float32 else epsilon**2), True)
    return engine.MinimizerOptions(_Warm(epsilon), tolerances, max_iterations)


class Smoother(Opaque):
    """Solves again at each `update`, and marginalises the variables that are older than `lag`, several at a time.

    `lag` counts the updates that bring costs, or the units of their `time`. An update runs Levenberg-Marquardt from the
    last estimate, until less than `rel_err_tolerance` of the cost is left to gain, or for `max_iterations`. Estimates
    are differentiable in the data of all the updates since the last `detach`.

    With `lag=None` everything is kept. A large graph is then solved in whole at least at every `relinearize_every`-th
    update, and the updates between see it as a Gaussian around that solution.
    """

    relinearize_every, _in_float32 = 32, False  # Of a smoother that was stored without them.

    def __init__(
        self,
        lag: float | None = None,
        dtype: torch.dtype | None = None,
        *,
        max_iterations: int = 20,
        rel_err_tolerance: float = 1e-8,
        relinearize_every: int = 32,
    ) -> None:
        if lag is not None and not number("lag", lag) >= 0:
            raise ValueError(f"lag must be zero or more, or None to keep everything, not {lag!r}.")
        for name, count in (("max_iterations", max_iterations), ("relinearize_every", relinearize_every)):
            if not (isinstance(count, (int, np.integer)) and count >= 1):
                raise ValueError(f"{name} must be a whole number, one or more, not {count!r}.")
        if not number("rel_err_tolerance", rel_err_tolerance) >= 0:
            raise ValueError(f"rel_err_tolerance must be zero or more, not {rel_err_tolerance!r}.")
        if dtype not in (None, torch.float32, torch.float64):
            raise ValueError(f"dtype must be torch.float32 or torch.float64, not {dtype!r}.")
        self.lag, self.dtype = lag, dtype or torch.get_default_dtype()
        self.max_iterations, self.rel_err_tolerance = max_iterations, rel_err_tolerance
        self.relinearize_every = relinearize_every
        self.time: float | None = None  # Of the last update.
        self._timed, self._serials = False, 0  # Whether updates give their times; how many unknowns have entered.
        self._roster, self._state, self._updater = Roster([], {}), State(), Updater()

    @uncompiled
    def update(
        self,
        costs: CostFunction | Iterable[CostFunction],
        time: float | None = None,
        *,
        keep: Variables = (),
        renew: Variables = (),
    ) -> Tensor:
        """Adds costs and solves. Gives which batch elements have converged, bool (B,).

        Variables that it has not seen enter at their present values, and their age counts from now. So does that of
        the variables in `renew`, while those in `keep` stay for good. The costs' data is copied, and no variable is
        written to. An update that raises leaves the smoother as it was. One without costs solves the whole graph,
        and ages nothing unless it gives a `time`.
        """
        given = admitted(costs := listed(costs), self.dtype, self._state, self._roster)
        if costs and in_backward() and not self._updater.made_in_backward:
            raise RuntimeError(
                "An update is being made in a backward pass. If a checkpoint is repeating it, that would add its costs "
                "twice. Update the smoother outside the checkpointed function or the hook, or make it inside."
            )
        advances = bool(costs) or time is not None
        now, before = self._now(time) if advances else self.time or 0.0, self._state
        horizon = self._horizon(now, in_float32 := _is_float32(time) if advances else self._in_float32)
        inference, entered = torch.is_inference_mode_enabled(), list[tuple[Record, list[int]]]()
        differentiable = torch.is_grad_enabled() or (not costs and before.differentiable)
        try:
            with engine.solving(given.device), torch.set_grad_enabled(differentiable):
                if differentiable != before.differentiable:  # Or the gradients would reach only a part of the past.
                    self._state = before.detached()
                window, wanted = self._joined(given, now, entered)
                window = self._dated(self._dated(window, renew, now), keep, math.inf)
                state, converged = self._advanced(window, wanted, given, horizon, inference)
        except BaseException:
            self._state = before
            for record, rows in entered:
                record.assign(rows, itertools.repeat(UNSEEN))
            raise
        self._state = state
        for record, _ in entered:
            self._roster.remember(record)
        if advances:
            self.time, self._timed, self._in_float32 = now, time is not None, in_float32
        return torch.from_numpy(converged)

    def _now(self, time: float | None) -> float:
        if self.time is not None and self._timed != (time is not None):
            raise ValueError("Give a time to every update, or to none: lag counts in one unit.")
        if time is None:
            return 0.0 if self.time is None else self.time + 1
        if not math.isfinite(now := number("time", time)) or (self.time is not None and now < self.time):
            raise ValueError(f"time must be finite and must not go back, but is {now} after {self.time}.")
        if _is_float32(time) and self.lag and abs(now) > _LAGS_IN_FLOAT32 * self.lag:
            raise ValueError(f"A time of {now} needs more than 32 bits to resolve lag={self.lag}; keep it in float64.")
        return now

    def _horizon(self, now: float | None, in_float32: bool) -> float:
        """The unknowns whose time is before this have left."""
        if self.lag is None or now is None:
            return -math.inf
        # Round-off must not evict a variable that is just as old as the lag: 0.4 - 0.3 is above 0.1.
        size = abs(now) + (lag := float(self.lag))
        added = min(_ROUNDINGS * math.ulp(size), _SHARE_OF_LAG * lag)
        return now - lag - (torch.finfo(torch.float32).eps * size if in_float32 else 2 * math.ulp(size) + added)

    def _joined(
        self, given: Registry, now: float, entered: list[tuple[Record, list[int]]]
    ) -> tuple[Window, Rows | None]:
        """The window with the new costs and their new unknowns, whose records it notes in `entered`. Also the rows of
        the past's pools that those costs touch, and that the window lacks; None if there are no costs."""
        window, older, serials, wanted = self._state.window, self._state.older, dict[Variable, list[int]](), Rows()
        costs = {cost: count for cost in given if (count := cost._count())}
        for cost in costs:
            for variable in cost._variables(True):
                if variable in serials:
                    continue
                record, elements = self._roster.find(variable)
                if new := sorted({k for k in elements if record.serials[k] == UNSEEN}, reverse=True):
                    entered.append((record, new))
                    window = self._with_elements(window, owner(variable), record, new, now)
                serials[variable] = own = [record.serials[k] for k in elements]
                if len(new) < len(elements):
                    kind, rows = self._places(window, variable, record, elements, f"Cost {cost.name!r} is on")
                    if old := [serial for serial, row in zip(own, rows) if row is None]:
                        wanted[kind] = sorted({*wanted.get(kind, ()), *self._state.find(older, kind, old)})  # type: ignore[arg-type]
        return window.with_costs(costs, serials, older), wanted if costs else None

    def _with_elements(self, window: Window, whole: Variable, record: Record, rows: list[int], now: float) -> Window:
        values = rows_at(whole.tensor, rows) if isinstance(whole, Array) else whole.tensor.unsqueeze(1)
        if np.count_nonzero(np.isfinite(values.numpy(force=True))) < values.numel():
            raise ValueError(f"Variable {whole.name!r} enters with NaN or infinity; give it a finite starting value.")
        self._serials, record.source = self._serials + len(rows), weakref.ref(whole)
        record.assign(rows, serials := list(range(lowest := UNSEEN - self._serials, lowest + len(rows))))
        known = window.pools.get(kind := kind_of(whole).key) or self._state.older.pools.get(kind)
        space = known.space if known else Space(whole)
        pool = Pool(space, space.entered(values), serials, [now] * len(rows), [record] * len(rows))
        return window.with_unknowns(kind, pool)

    def _places(
        self, window: Window, variable: Variable, record: Record, elements: Sequence[int], subject: str
    ) -> tuple[Hashable, list[Any]]:
        """The pool of a variable's elements, and their rows in it. Those that are in the past have None."""
        state, serials, kind = self._state, [record.serials[k] for k in elements], kind_of(variable).key
        if None in (rows := state.find(window, kind, serials)):
            for k, serial, *found in zip(elements, serials, rows, state.find(state.older, kind, serials)):
                if found != [None, None]:
                    continue
                others = [pool for w in (window, state.older) for other, pool in w.pools.items() if other != kind]
                if serial == UNSEEN:
                    cause = "is not in the smoother; first give it a cost on that variable"
                elif any(serial in pool.serials for pool in others):
                    cause = (
                        "has the name of a variable of another class, size or attributes, among which a tensor "
                        "equals only itself; rename it or, if it is that variable, use its estimate, asked for by name"
                    )
                else:
                    cause = self._has_left()
                element = f"[{k}]" if isinstance(variable, Array) else ""
                raise ValueError(f"{subject} {variable.name!r}{element}, which {cause}.")
        return kind, rows

    def _dated(self, window: Window, variables: Variables, time: float) -> Window:
        for given in [variables] if isinstance(variables, (Variable, str)) else variables:
            variable = self._meant(given, subject := "keep or renew has", window)
            kind, rows = self._places(window, variable, *self._roster.find(variable), subject)
            if chosen := set(rows) - {None}:
                times = [max(old, time) if row in chosen else old for row, old in enumerate(window.pools[kind].times)]
                window = Window({**window.pools, kind: window.pools[kind]._replace(times=times)}, window.tables)
        return window

    def _advanced(
        self, window: Window, wanted: Rows | None, given: Registry, horizon: float, inference: bool
    ) -> tuple[State, np.ndarray]:
        options = _options(self.dtype, float(self.rel_err_tolerance), int(self.max_iterations))
        try:
            return self._updater.advance(
                self._state, window, wanted, horizon, options, self.relinearize_every, inference
            )
        except NotFinite as failure:
            raise ValueError(why_refused(given, *failure.args)) from None

    def _whole(self) -> Window:
        """A window of all the unknowns. If updates have come since the past was solved, that takes a solve of the whole
        graph, with gradients if the last update had them."""
        state, inference = self._state, torch.is_inference_mode_enabled()
        if (past := state.past) is not None and state.window.tables:
            with engine.solving(state.pools[0].values.device), torch.set_grad_enabled(state.differentiable):
                state, converged = self._advanced(state.window, None, Registry(self.dtype), state.horizon, inference)
            # A parameter may yet change after `detach`, so the solve that it asked for is still due.
            self._state = state.detached() if past.is_due else state
            if not converged.all():
                warnings.warn(
                    f"The smoother had to solve its whole graph, and batch element {converged.argmin()} has not "
                    f"converged in max_iterations={self.max_iterations}. Raise that, or call update([]) until it has.",
                    RuntimeWarning,
                    stacklevel=caller(),
                )
        return state.window if state.past is None else state.older

    def _located(self, variables: list[Variable], subject: str) -> tuple[Window, list[tuple[Hashable, list[int]]]]:
        """A window that holds the variables, and their pools and rows in it."""
        window, found = self._state.window, [(v, *self._roster.find(v), subject) for v in variables]
        places = [self._places(window, *x) for x in found]
        if any(None in rows for _, rows in places):
            window = self._whole()
            places = [self._places(window, *x) for x in found]
        return window, places

    def _meant(self, variable: V | str, subject: str, newer: Window = EMPTY) -> V:
        """The plain variable that a name stands for, which may so far be only in the `newer` window."""
        if not isinstance(variable, str):
            return variable
        record = self._roster.named(variable)
        if record and record.is_array:
            raise ValueError(f"{variable!r} names an array. Give the array itself, or a selection of it.")
        if record and record.serials[0] != UNSEEN:
            for pool in (*self._state.pools, *newer.pools.values()):
                if record.serials[0] in pool.serials:
                    return pool.space.empty._prototype._like(pool.values[:, 0], record.name)  # type: ignore[return-value]
            raise ValueError(f"{subject} {variable!r}, which {self._has_left()}.")
        # The roster forgets a name that has left once no variable bears it.
        forgotten = "" if record or self.lag is None else f" Either it never entered, or it {self._has_left()}."
        raise ValueError(f"The smoother holds no variable {variable!r}.{forgotten}")

    def _has_left(self) -> str:
        return f"has left the smoother, being older than lag={self.lag}; raise that, or use keep= or renew="

    @uncompiled
    def estimate(self, variable: V | str) -> V:
        """A variable of the same class and name that holds the present estimate. A selection gives an array."""
        variable = self._meant(variable, subject := "An estimate is asked of")
        window, [(kind, rows)] = self._located([variable], subject)
        values = rows_at(window.pools[kind].values, rows) if len(rows) else Space(variable).empty.tensor
        found: Any
        if of_selection := owner(variable) is not variable:
            found = owner(variable)._result(values)
        else:
            found = variable._like(values if isinstance(variable, Array) else values[:, 0])
        self._roster.note_estimate(found, [window.pools[kind].serials[row] for row in rows], of_selection)
        return found

    @uncompiled
    def covariance(self, variable: Variable | str, other: Variable | str | None = None) -> Tensor:
        """As an optimizer's: (B, d, d) for a variable, (B, d, e) for two, and (B, K, d, e) with arrays."""
        subject = "A covariance is asked of"
        variables = [self._meant(v, subject) for v in (variable, variable if other is None else other)]
        window, places = self._located(variables, subject)
        rows, columns = (window.coordinates(*place) for place in places)
        check_pairs(rows, columns)
        if not window.tables:
            raise ValueError("The smoother holds no costs, so there is no covariance.")
        inference = torch.is_inference_mode_enabled()
        with engine.solving(window.values[0].device):
            problem, values = window.problem(self._state.batch, inference)
            jacobian, solver = problem.linearize(values)[1], solver_for(problem, values[0]).precise
            factor = solver.factor(jacobian, None, None)
            blocks = checked_blocks(solver, jacobian, factor, rows, columns)
        blocks = where_regular(blocks, factor.ok, "covariance", lambda: why_no_covariance(window, factor))
        return blocks if any(isinstance(v, Array) for v in variables) else blocks[:, 0]

    def __contains__(self, variable: Variable | str) -> bool:
        """Whether the variable, or every element of the array or selection, has entered and not yet left."""
        if isinstance(variable, str):
            pools, named = self._state.pools, self._roster.named(variable)
            horizon = self._state.horizon
            return named is not None and all(
                any(pool.row(serial, horizon) is not None for pool in pools) for serial in named.serials
            )
        record, rows = self._roster.find(variable)
        state, place = self._state, (kind_of(variable).key, [record.serials[k] for k in rows])
        pairs = zip(state.find(state.window, *place), state.find(state.older, *place))
        return all(recent is not None or old is not None for recent, old in pairs)

    def __len__(self) -> int:
        """How many variables and elements of arrays it holds."""
        return self._state.count()

    def __bool__(self) -> bool:
        return True

    def detach(self) -> Smoother:
        """Cuts what it holds from the graph, in place, so that later gradients stop here. Gives the smoother."""
        for table in (*self._state.window.tables.values(), *self._state.older.tables.values()):
            table.form.watch.check_detachable()
        self._state = self._state.detached()
        return self

    def __deepcopy__(self, memo: dict[Any, Any]) -> Smoother:
        """Its variables that the same call copies keep their names, by which the copy knows them."""
        copies = {variable: copy.deepcopy(variable, memo) for variable in self._roster.variables()}
        twin = memo[id(self)] = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        for variable, new in copies.items():
            new.name = variable.name
        twin._roster.follow(self._roster, copies)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        window, records = self._whole(), self._roster.records()
        # A factor is not stored. This smoother drops its own, so that both solve the whole graph next.
        self._state = self._state._replace(window=window, past=None)
        arrays, costs = window.as_costs()
        derived = "_roster", "_state", "_updater"
        state = {name: value for name, value in vars(self).items() if name not in derived}
        state["records"] = [(record.name, record.is_array, list(record.serials)) for record in records]
        state["numbered"] = dict(self._roster.numbered)
        state["pools"] = [
            (arrays[kind], pool.serials, pool.times, [record.name for record in pool.records])
            for kind, pool in window.pools.items()
        ]
        state["tables"] = [(c, t.serials.tolist(), t.names) for c, t in zip(costs, window.tables.values())]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        parts = "records", "numbered", "pools", "tables"
        vars(self).update({name: value for name, value in state.items() if name not in parts})
        records = {name: Record(name, is_array, list(x)) for name, is_array, x in state["records"]}
        self._roster = Roster(list(records.values()), state.get("numbered", {}))
        self._updater, window = Updater(), EMPTY
        for array, serials, times, names in state["pools"]:
            columns = serials, times, [records[name] for name in names]
            window = window.with_unknowns(kind_of(array).key, Pool(Space(array), array.tensor, *columns))
        for cost, serials, names in state["tables"]:
            touched = dict(zip(dict.fromkeys(cost._variables(True)), map(list, zip(*serials))))
            window = window.with_costs({cost: len(names)}, touched, EMPTY, names)
        self._state = State(window, None, self._horizon(self.time, self._in_float32))
