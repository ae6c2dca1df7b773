"""The fixed-lag smoother: add the new costs, solve, and marginalise what has grown old."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from solver import _engine as engine
from solver import _sparse as sparse
from solver.core import Array, CostFunction, Objective
from solver.core import _access as access
from solver.core._marginalization import elements_at, instances_by_cost, prior_of
from solver.core._planning.grouping import kind_of
from solver.core._planning.layout import Layout
from solver.core.array import owner, specimen
from solver.core.cost_function import common_batch
from solver.core.structure import Opaque
from solver.geometry import Variable

from ..nonlinear.methods import LevenbergMarquardt
from ..options import number
from .refusals import check_names_unread, why_refused
from .roster import UNSEEN, Record, Roster
from .window import Window, empty_array, rows_at

V = TypeVar("V", bound=Variable)
Variables = Variable | Iterable[Variable]

_WIDEST_WHOLE = 16  # Coordinates. A window's prior takes many shapes, and each is traced sooner in bands.
_IMPLICIT = engine.Backward(engine.BackwardMode.IMPLICIT)


class _Warm(engine.LevenbergMarquardt):
    """Starts undamped, since the last estimate is nearly right, and damping would only hold back the soft modes of a
    long path. A poor step brings in the usual damping at once."""

    def start(self, damping: Any) -> Any:
        return super().start(damping)._replace(restart=engine.INITIAL_DAMPING)


class Smoother(Opaque):
    """Solves again at each `update`, and then marginalises the variables that are older than `lag`.

    `lag` counts updates, or the units of their `time`; with None everything is kept. An update runs Levenberg-Marquardt
    from the last estimate, until less than `rel_err_tolerance` of the cost is left to gain, or for `max_iterations`.
    Estimates are differentiable in the data of all the updates since the last `detach`.
    """

    def __init__(
        self,
        lag: float | None = None,
        dtype: torch.dtype | None = None,
        *,
        max_iterations: int = 20,
        rel_err_tolerance: float = 1e-8,
    ) -> None:
        if lag is not None and not number("lag", lag) >= 0:
            raise ValueError(f"lag must be zero or more, or None to keep everything, not {lag!r}.")
        if not (isinstance(max_iterations, (int, np.integer)) and max_iterations >= 1):
            raise ValueError(f"max_iterations must be a whole number, one or more, not {max_iterations!r}.")
        if not number("rel_err_tolerance", rel_err_tolerance) >= 0:
            raise ValueError(f"rel_err_tolerance must be zero or more, not {rel_err_tolerance!r}.")
        self.lag, self.dtype = lag, dtype or torch.get_default_dtype()
        self.max_iterations, self.rel_err_tolerance = max_iterations, rel_err_tolerance
        self.time: float | None = None  # Of the last update.
        self._timed, self._serials = False, 0  # Whether updates give their times; how many unknowns have entered.
        self._roster, self._window, self._objective = Roster([]), Window({}, {}), Objective(self.dtype)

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
        written to. An update that raises leaves the smoother as it was.
        """
        now, given = self._now(time), self._admitted([costs] if isinstance(costs, CostFunction) else costs)
        inference, entered = torch.is_inference_mode_enabled(), list[tuple[Record, np.ndarray]]()
        try:
            with engine.solving(given.device):
                window = self._joined(given, now, entered)
                window = self._dated(self._dated(window, renew, now), keep, math.inf)
                window, converged = self._solved(window, given, now, inference)
        except BaseException:
            for record, rows in entered:
                record.serials[rows] = UNSEEN
            raise
        self._window, self.time, self._timed = window, now, time is not None
        return torch.from_numpy(converged)

    def _now(self, time: float | None) -> float:
        if self.time is not None and self._timed != (time is not None):
            raise ValueError("Give a time to every update, or to none: lag counts in one unit.")
        if time is None:
            return 0.0 if self.time is None else self.time + 1
        if not math.isfinite(now := number("time", time)) or (self.time is not None and now < self.time):
            raise ValueError(f"time must be finite and must not go back, but is {now} after {self.time}.")
        return now

    def _admitted(self, costs: Iterable[CostFunction]) -> Objective:
        """An objective of the new costs, which checks their names, dtypes and shapes."""
        costs, given = list(costs), Objective(self.dtype)
        first = next((v for cost in costs if isinstance(cost, CostFunction) for v in cost.optim_vars), None)
        if first is not None and not self._window.pools:
            self._objective = Objective(self.dtype).to(owner(first).device)
        given.device = self._objective.device
        for cost in costs:
            given.add(cost)
        variables = [*given.optim_vars.values(), *given.aux_vars.values()]
        held = max([pool.values.shape[0] for pool in self._window.pools.values()], default=1)
        common_batch(variables)
        for v in variables:
            if v.device != given.device:
                raise ValueError(f"Variable {v.name!r} is on {v.device}, but the smoother is on {given.device}.")
            if not v.shape[0] or (held != 1 and v.shape[0] not in (1, held)):
                raise ValueError(f"Variable {v.name!r} has a batch of {v.shape[0]}, but the smoother's is {held}.")
        return given

    def _joined(self, given: Objective, now: float, entered: list[tuple[Record, np.ndarray]]) -> Window:
        """The window with the new costs and their new unknowns, whose records it notes in `entered`."""
        window, serials = self._window, dict[Variable, np.ndarray]()
        costs: dict[CostFunction, Any] = {cost: cost.name for cost in given if cost._count()}
        for cost in costs:
            for variable in cost._variables(True):
                if variable in serials:
                    continue
                record, rows = self._roster.find(variable)
                if len(new := rows[record.serials[rows] == UNSEEN]):
                    entered.append((record, new := np.unique(new)))
                    window = self._with_elements(window, owner(variable), record, new, now)
                serials[variable] = self._places(window, variable, f"Cost {cost.name!r} is on")[2]
        return window.with_costs(costs, serials)

    def _with_elements(self, window: Window, whole: Variable, record: Record, rows: np.ndarray, now: float) -> Window:
        values = rows_at(whole.tensor, rows) if isinstance(whole, Array) else whole.tensor.unsqueeze(1)
        if not values.isfinite().all():
            raise ValueError(f"Variable {whole.name!r} enters with NaN or infinity; give it a finite starting value.")
        record.serials[rows] = serials = np.arange(self._serials, self._serials + len(rows))
        self._serials += len(rows)
        return window.with_unknowns(whole, values, serials, np.full(len(rows), now), np.array([record] * len(rows)))

    def _places(self, window: Window, variable: Variable, subject: str) -> tuple[Hashable, np.ndarray, np.ndarray]:
        """The pool of a variable's elements, their rows in it, and their serial numbers."""
        record, elements = self._roster.find(variable)
        serials, pool = record.serials[elements], window.pools.get(kind := kind_of(variable).key)
        held = np.array([UNSEEN - 1]) if pool is None else pool.serials
        rows = np.minimum(held.searchsorted(serials), len(held) - 1)
        if len(missing := np.flatnonzero(held[rows] != serials)):
            serial = serials[missing[0]]
            if serial == UNSEEN:
                cause = "is not in the smoother; first give it a cost on that variable"
            elif any(serial in other.serials for other in window.pools.values()):
                cause = "has the name of a variable of another class or size; rename it"
            else:
                cause = f"has left the smoother, being older than lag={self.lag}; raise that, or use keep= or renew="
            element = f"[{elements[missing[0]]}]" if isinstance(variable, Array) else ""
            raise ValueError(f"{subject} {variable.name!r}{element}, which {cause}.")
        return kind, rows, serials

    def _dated(self, window: Window, variables: Variables, time: float) -> Window:
        pools = dict(window.pools)
        for variable in [variables] if isinstance(variables, Variable) else variables:
            kind, rows, _ = self._places(window, variable, "keep or renew has")
            if len(rows):
                times = pools[kind].times.copy()
                times[rows] = np.maximum(times[rows], time)
                pools[kind] = pools[kind]._replace(times=times)
        return Window(pools, window.tables)

    def _solved(self, window: Window, given: Objective, now: float, inference: bool) -> tuple[Window, np.ndarray]:
        if not window.tables:
            return window, np.ones(1, bool)
        window.present(self._objective)
        layout, problem, start = access.bind(self._objective, inference=inference)
        check_names_unread(layout)
        pattern, epsilon = layout.plan.pattern, torch.finfo(self.dtype).eps
        solver = sparse.Solver(pattern, self.dtype, sparse.choose(pattern, problem.batch, self.dtype, start[0].device))
        tolerances = engine.Tolerances(0.0, max(float(self.rel_err_tolerance), 16 * epsilon), True)
        options = engine.MinimizerOptions(_Warm(epsilon), tolerances, int(self.max_iterations))
        solution = engine.solve_problem(problem, start, options, engine.Learnable(), solver, _IMPLICIT, None)
        if solution.summary.failed.any():
            raise ValueError(why_refused(window, given, layout, solution.summary))
        values = {stack.variables[0]: x for stack, x in zip(layout.pools, solution.values)}
        window = Window({k: p._replace(values=values[p.array]) for k, p in window.pools.items()}, window.tables)
        if self.lag is not None:
            # Round-off must not evict a variable that is just as old as the lag: 0.4 - 0.3 is above 0.1.
            before = now - float(self.lag) - 2 * math.ulp(abs(now) + float(self.lag))
            times = {pool.array: pool.times for pool in window.pools.values()}
            if (leaving := np.concatenate([times[array] for array in values]) < before).any():  # type: ignore[index]
                clique = engine.Clique.at(problem, solution.values, leaving)
                if clique.undefined():  # The last step of a solve is not linearised.
                    raise ValueError(why_refused(window, given, layout, solution.summary))
                window = _marginalized(window, layout, clique, solution.values[0], before)
        return window, solution.summary.converged

    def _meant(self, variable: V | str) -> V:
        """A name stands for a plain variable."""
        if not isinstance(variable, str):
            return variable
        if (record := self._roster.named(variable)) and not record.is_array:
            for pool in self._window.pools.values():
                if record.serials[0] in pool.serials:
                    return specimen(pool.array)._like(pool.values[:, 0], variable)
        raise ValueError(f"The smoother holds no variable {variable!r}. For an array, give it or a selection of it.")

    def estimate(self, variable: V | str) -> V:
        """A variable of the same class and name that holds the present estimate. A selection gives an array."""
        variable = self._meant(variable)
        kind, rows, serials = self._places(self._window, variable, "An estimate is asked of")
        values = rows_at(self._window.pools[kind].values, rows) if len(rows) else empty_array(variable).tensor
        found: Any
        if owner(variable) is not variable:
            found = owner(variable)._result(values)
        else:
            found = variable._like(values if isinstance(variable, Array) else values[:, 0])
        record, elements = self._roster.find(found)
        record.serials[elements] = serials  # A selection's estimate has a new name, yet stands for the same unknowns.
        return found

    def covariance(self, variable: Variable | str, other: Variable | str | None = None) -> Tensor:
        """As an optimizer's: (B, d, d) for a variable, (B, d, e) for two, and (B, K, d, e) with arrays."""
        variables, window = [self._meant(v) for v in (variable, variable if other is None else other)], self._window
        places = [self._places(window, v, "A covariance is asked of") for v in variables]
        window.present(self._objective)
        try:
            blocks = LevenbergMarquardt(self._objective).covariance(*[window.pools[k].array[i] for k, i, _ in places])
        except RuntimeError as error:
            for pool in window.pools.values():
                for row, (serial, record) in enumerate(zip(pool.serials, pool.records)):
                    if f"{pool.array.name!r}[{row}]" in str(error):
                        raise RuntimeError(
                            f"The covariance is undefined, since the costs do not determine {record.label(serial)}. "
                            "Anchor the problem with a prior, such as th.Difference, or add measurements."
                        ) from None
            raise
        return blocks if any(isinstance(v, Array) for v in variables) else blocks[:, 0]

    def __contains__(self, variable: Variable) -> bool:
        """Whether the variable, or every element of the array or selection, has entered and not yet left."""
        record, rows = self._roster.find(variable)
        pool = self._window.pools.get(kind_of(variable).key)
        return pool is not None and bool(np.isin(record.serials[rows], pool.serials).all())

    def __len__(self) -> int:
        """How many variables and elements of arrays it holds."""
        return sum(len(pool.serials) for pool in self._window.pools.values())

    def __bool__(self) -> bool:
        return True

    def detach(self) -> Smoother:
        """Cuts what it holds from the graph, in place, so that later gradients stop here. Gives the smoother."""
        self._window = self._window.mapped(Tensor.detach)
        self._window.present(self._objective)
        return self

    def __getstate__(self) -> dict[str, Any]:
        window, records = self._window, self._roster.records()
        window.present(self._objective)
        state = {name: value for name, value in vars(self).items() if name not in ("_roster", "_window", "_objective")}
        state["records"] = [(record.name, record.is_array, record.serials.tolist()) for record in records]
        state["pools"] = [
            (pool.array, pool.serials.tolist(), pool.times.tolist(), [record.name for record in pool.records])
            for pool in window.pools.values()
        ]
        state["tables"] = [(t.form.cost, t.serials.tolist(), t.names.tolist()) for t in window.tables.values()]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({name: value for name, value in state.items() if name not in ("records", "pools", "tables")})
        records = {name: Record(name, is_array, np.array(x, np.int64)) for name, is_array, x in state["records"]}
        self._roster, window, self._objective = Roster(list(records.values())), Window({}, {}), Objective(self.dtype)
        for array, serials, times, names in state["pools"]:
            columns = np.array(serials, np.int64), np.array(times), np.array([records[name] for name in names])
            window = window.with_unknowns(array, array.tensor, *columns)
            self._objective.to(array.device)
        for cost, serials, names in state["tables"]:
            touched = dict(zip(dict.fromkeys(cost._variables(True)), np.array(serials, np.int64).T))
            window = window.with_costs({cost: np.array(names, object)}, touched)
        self._window = window


def _marginalized(window: Window, layout: Layout, clique: engine.Clique, like: Tensor, before: float) -> Window:
    """With a prior in place of the clique, and without the unknowns whose time is before that."""
    by_array = {pool.array: pool for pool in window.pools.values()}
    serials = {
        array._prototype._like(by_array[array].values[:, row]): by_array[array].serials[row]
        for array, row in elements_at(layout, clique.blocks[clique.stays])
    }
    prior, gone = prior_of(clique, list(serials), like, "prior", _WIDEST_WHOLE), instances_by_cost(layout, clique)
    tables = {
        key: table.only(np.delete(np.arange(len(table.names)), gone[table.form.cost]))
        if table.form.cost in gone
        else table
        for key, table in window.tables.items()
    }
    window = Window({k: pool.only(np.flatnonzero(pool.times >= before)) for k, pool in window.pools.items()}, tables)
    return (window if prior is None else window.with_costs({prior: prior.name}, serials)).pruned()
