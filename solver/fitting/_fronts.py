"""The two public functions, which read SciPy's arguments into a task."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from solver.geometry import Variable

from ._arrays import Argument, Converter, Shape, broadcast, is_array, ungrouped
from ._by_sample import by_sample
from ._losses import Loss, PoissonCost, poisson_error, resolve_loss
from ._objective import MEMO, Task
from ._result import CurveFit, Fit
from ._samples import read_sigma, whitener, without_missing
from ._solve import Settings, solve
from ._starts import read_starts
from ._trial import Array, as_residuals, batch_axes, cut
from ._unknowns import Unknowns

F = TypeVar("F", bound=Fit)
Residual = Callable[[Sequence[Tensor], Sequence[Any]], Tensor]
_PREDICTORS = range(2, 65)  # How many rows of x a model might take, which a batch of that length could be mistaken for.


def curve_fit(
    f: Callable[..., Tensor],
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    bounds: Any = None,
    loss: Any = None,
    *,
    f_scale: Any = 1.0,
    nan_policy: str | None = None,
    check_finite: bool = False,
    starts: Any = None,
    **options: Any,
) -> CurveFit:
    """Fits `ydata ≈ f(xdata, *p)` as `scipy.optimize.curve_fit` does, for a batch of curves, with gradients.

    Arrays may be tensors, NumPy arrays or lists. The leading axes of `ydata` and `p0` broadcast to the batch.

    Args:
        f: The model of one curve, written in torch. It gets each parameter as a 0-d tensor, and returns (M,) values.
        xdata: The predictors, or a tuple of arrays of them. Leading axes that fit the batch are cut along it.
        ydata: (..., M) samples, real or complex.
        p0: (..., P) starting values, or a list with an array or a number for each parameter. By default, ones.
        sigma: Standard deviations that broadcast to `ydata`, or (..., M, M) covariance matrices.
        absolute_sigma: Whether `sigma` is the noise itself. Otherwise the residuals give its scale.
        bounds: `(lower, upper)`, each of which broadcasts to (..., P), or a `scipy.optimize.Bounds`.
        loss: "linear", "soft_l1", "huber", "cauchy", "arctan", "welsch", "tukey", "hinge", "geman_mcclure" or a
            subclass of `RobustLoss`; or "poisson", for the maximum-likelihood fit to counts.
        f_scale: The size of residual at which a robust loss sets in: a number, or one for each curve.
        nan_policy: With "omit", samples with a NaN are left out. With None their curves fail, and "raise" raises.
        check_finite: Whether to raise an error if the data hold NaN or infinity.
        starts: How many starts to try for each curve, `p0` among them; or (..., S, P) starts to try besides `p0`.
        **options: `max_iterations`, `ftol`, `chunk_size`, `progress`, `verbose` and `pure`; see the manual.

    Returns:
        The fit, which also unpacks as `popt, pcov`.
    """
    settings, kind = Settings.read("curve_fit", options), resolve_loss(loss)
    _check_callable("f", f)
    if nan_policy not in (None, "omit", "raise"):
        raise ValueError(f"nan_policy is None, 'omit' or 'raise', not {nan_policy!r}.")
    convert = Converter(xdata, ydata, p0, sigma).seeing(bounds, f_scale, starts)
    y = convert("y", ydata)
    if kind is PoissonCost and (sigma is not None or y.is_complex()):
        raise ValueError("loss='poisson' takes real counts, which give their own noise, and so no sigma.")
    names = _parameter_names(f)
    if p0 is None and not names:
        raise ValueError("The number of f's parameters cannot be read from its signature; give p0.")
    start = torch.atleast_1d(convert.vector("p0", [1.0] * len(names) if p0 is None else p0))
    _check_count(f, names, start)
    if not y.ndim or not y.shape[-1] or (batch := broadcast(y.shape[:-1], start.shape[:-1])) is None:
        raise ValueError(
            f"y has shape {tuple(y.shape)} and p0 has shape {tuple(start.shape)}. They must be (..., samples) and "
            "(..., parameters), with leading axes that broadcast."
        )
    unknowns = Unknowns("p0", start, convert, batch, None)
    limits, shape = unknowns.bounds(bounds, convert), (*batch, y.shape[-1])
    if p0 is None and limits is not None:
        unknowns.parts[0] = unknowns.parts[0]._replace(rows=_inside(*limits))

    several = isinstance(xdata, tuple) and any(map(is_array, xdata))
    named = (
        {f"x[{i}]": x for i, x in enumerate(xdata)}
        if several
        else {"x": list(xdata) if isinstance(xdata, (tuple, range)) else xdata}
    )
    arrays, fill = _arrays(named, convert, keep_integers=False)

    def model(p: Sequence[Tensor], values: Sequence[Any]) -> Tensor:
        x = tuple(fill(values)) if several else fill(values)[0]
        result = as_residuals("f", f(x, *unknowns.values(p).unbind()))
        if result.shape != shape[-1:]:
            given = ", ".join(f"{key} of shape {tuple(v.shape)}" for (key, _, _), v in zip(arrays, values))
            raise ValueError(
                f"f returned shape {tuple(result.shape)} for {given or 'x'}, but y has shape {own}, and so needs "
                f"{shape[-1:]}. The samples lie along the last axis of y, and any axes before that are a batch; transpose y if "
                "its samples come first."
            )
        return result

    own, constants = tuple(y.shape), _constants(named, arrays)
    predictors = _cut_along_batch("f", f, (constants, shape), model, unknowns, arrays, _PREDICTORS)
    counts, present = Argument.cut("y", y, y.ndim - 1, batch), None
    if nan_policy == "raise" or (check_finite and nan_policy is None):
        _refuse_missing([counts, *predictors], infinite=nan_policy is None)
    noise = None if sigma is None else read_sigma(convert("sigma", sigma), shape)
    if nan_policy == "omit":
        present, counts, predictors = without_missing(counts, predictors)
    data = [counts, *predictors]
    if noise is not None:
        data.append(whitener(noise, present))
    if present is not None:
        data.append(Argument("present", present.to(convert.dtype), shape[-1:]))
    count, weighted, masked = len(predictors), noise is not None, present is not None

    def residual(p: Sequence[Tensor], values: Sequence[Any]) -> Tensor:
        mean = model(p, values[1 : 1 + count])
        if masked:
            mean = torch.where(values[-1] > 0, mean, values[0])
        error = poisson_error(mean, values[0]) if kind is PoissonCost else mean - values[0]
        if not weighted:
            return error
        scale = values[1 + count]
        return error / scale if scale.ndim == 1 else (scale * error).sum(1)

    if masked and kind is PoissonCost:  # A zero count has an error even where the mean equals it.
        data[0] = counts._replace(rows=torch.where(data[-1].rows > 0, counts.rows, 1))
    scale = _f_scale(f_scale, kind, convert, batch)
    key = ("curve_fit", several, constants, weighted, masked)
    task = Task("f", f, residual, key, unknowns, data, limits, kind, scale, settings.pure)
    share = None if present is None else present.to(convert.dtype).mean(1)
    return _fit(CurveFit, task, settings, convert, starts, share, not (absolute_sigma or kind is PoissonCost), names)


def least_squares(
    fun: Callable[..., Any],
    x0: Any,
    args: Any = (),
    bounds: Any = None,
    loss: Any = None,
    *,
    f_scale: Any = 1.0,
    kwargs: Mapping[str, Any] | None = None,
    absolute_sigma: bool = False,
    starts: Any = None,
    batch_ndim: int | None = None,
    **options: Any,
) -> Fit:
    """Minimises ½ Σ fun(x, *args)² as `scipy.optimize.least_squares` does, for a batch of problems, with gradients.

    Args:
        fun: The residuals of one problem, written in torch: a tensor of any shape, or a list of tensors.
        x0: (..., P) starting values, whose leading axes are the batch; a group such as `SE3`; a dict of those, whose
            batch is the leading axes that all its entries share; or an `nn.Module`, whose weights are fitted in place.
        args: Further arguments of `fun`. An array or a group whose leading axes fit the batch is cut along it.
        bounds: `(lower, upper)`, each of which broadcasts to `x0`, or is a dict for some of its entries.
        loss: As for `curve_fit`, apart from "poisson".
        f_scale: The size of residual at which a robust loss sets in: a number, or one for each problem.
        kwargs: Keyword arguments of `fun`, which are treated as `args` are.
        absolute_sigma: Whether the residuals have unit variance. Otherwise the covariance is scaled by theirs.
        starts: How many starts to try for each problem, `x0` among them; or (..., S, P) starts to try besides `x0`.
        batch_ndim: How many leading axes of `x0` are the batch, where the usual rule is not what is meant.
        **options: `max_iterations`, `ftol`, `chunk_size`, `progress`, `verbose` and `pure`; see the manual.
    """
    settings, kind = Settings.read("least_squares", options), resolve_loss(loss)
    _check_callable("fun", fun)
    if kind is PoissonCost:
        raise ValueError("loss='poisson' needs the counts apart from the model; use curve_fit.")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple, but is a {type(args).__name__}. For one argument, write args=(data,).")
    keywords, positions = list(kwargs or {}), len(args)
    named = {f"args[{i}]": x for i, x in enumerate(args)} | {f"kwargs[{k!r}]": x for k, x in (kwargs or {}).items()}
    convert = Converter(x0, *[x for x in named.values() if is_array(x)]).seeing(bounds, f_scale, starts)
    unknowns = Unknowns("x0", x0, convert, None, batch_ndim)
    arrays, fill = _arrays(named, convert, keep_integers=True)

    def residual(x: Sequence[Tensor], values: Sequence[Any]) -> Tensor:
        given = fill(values)
        rest = dict(zip(keywords, given[positions:]))
        return as_residuals("fun", unknowns.call(lambda x: fun(x, *given[:positions], **rest), x))

    key = ("least_squares", _constants(named, arrays), id(unknowns.module))
    data = _cut_along_batch("fun", fun, key, residual, unknowns, arrays)
    limits, scale = unknowns.bounds(bounds, convert), _f_scale(f_scale, kind, convert, unknowns.batch)
    task = Task("fun", fun, residual, key, unknowns, data, limits, kind, scale, settings.pure)
    return _fit(Fit, by_sample(task), settings, convert, starts, None, not absolute_sigma, ())


def _fit(
    kind: type[F],
    task: Task,
    settings: Settings,
    convert: Converter,
    starts: Any,
    share: Tensor | None,
    scaled: bool,
    names: Sequence[str],
) -> F:
    numpy = convert.has_numpy and not convert.has_tensors
    with torch.set_grad_enabled(torch.is_grad_enabled() and not numpy):
        solved = solve(task, settings, read_starts(starts, task.unknowns, task.bounds, convert), share, scaled)
    # Lists alone give NumPy arrays, as in SciPy, unless the function has captured something that wants a gradient.
    fit = kind(task, solved, not (convert.has_tensors or solved.cost.requires_grad), scaled, names)
    if settings.verbose:
        print(fit.summary())
    return fit


def _check_callable(name: str, function: Any) -> None:
    if not callable(function):
        raise TypeError(f"The first argument, {name}, must be a function, but is a {type(function).__name__}.")


def _parameter_names(f: Any) -> list[str]:
    """Those after x. It is empty if the signature does not tell."""
    if (names := MEMO.take(f, "names")) is None:
        names = []
        with suppress(TypeError, ValueError):
            parameters = inspect.signature(f.forward if isinstance(f, torch.nn.Module) else f).parameters.values()
            if not any(p.kind is p.VAR_POSITIONAL for p in parameters):
                names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][1:]
    MEMO.put(f, "names", names)
    return names


def _check_count(f: Any, names: Sequence[str], start: Tensor) -> None:
    if names and len(names) != start.shape[-1]:
        try:  # The others may have defaults.
            inspect.signature(f.forward if isinstance(f, torch.nn.Module) else f).bind(*range(1 + start.shape[-1]))
        except TypeError:
            raise TypeError(
                f"f takes the parameters {list(names)} after x, but p0 has shape {tuple(start.shape)}, whose last axis "
                "must have a value for each. f is called as f(x, *p)."
            ) from None


def _inside(lower: Tensor, upper: Tensor) -> Tensor:
    """SciPy's default start: the middle of two bounds, one away from a single bound, and otherwise one."""
    lower, upper = lower.detach(), upper.detach()
    single = torch.where(lower.isfinite(), lower + 1, torch.where(upper.isfinite(), upper - 1, 1))
    return torch.where((upper - lower).isfinite(), (lower + upper) / 2, single)


def _arrays(
    named: Mapping[str, Any], convert: Converter, keep_integers: bool
) -> tuple[list[Array], Callable[[Sequence[Any]], list[Any]]]:
    """The arrays among the values, and a function that gives all the values, with others in the arrays' places."""
    arrays: list[Array] = [
        (name, *ungrouped(x, convert)) if isinstance(x, Variable) else (name, convert(name, x, keep_integers), None)
        for name, x in named.items()
        if is_array(x)
    ]
    places = {name: i for i, (name, _, _) in enumerate(arrays)}
    template = [(places.get(name), None if name in places else x) for name, x in named.items()]
    return arrays, lambda values: [x if place is None else values[place] for place, x in template]


def _constants(named: Mapping[str, Any], arrays: Sequence[Array]) -> Hashable:
    """Identifies the values that are passed on as they are."""
    others = named.keys() - {name for name, _, _ in arrays}
    return tuple((name, repr(x) if np.isscalar(x) else id(x)) for name, x in named.items() if name in others)


def _cut_along_batch(
    name: str,
    function: Any,
    key: Hashable,
    residual: Residual,
    unknowns: Unknowns,
    arrays: Sequence[Array],
    inner: Iterable[int] = (),
) -> list[Argument]:
    batch = unknowns.batch
    if not batch:
        return cut(arrays, [0] * len(arrays), batch)
    key = (key, batch, *[part.form for part in unknowns.parts], *[(x.shape, type(group)) for _, x, group in arrays])
    if (axes := MEMO.take(function, key)) is None:
        axes = batch_axes(name, residual, unknowns, arrays, inner)
    MEMO.put(function, key, axes)
    return cut(arrays, axes, batch)


def _refuse_missing(arguments: Sequence[Argument], infinite: bool) -> None:
    for argument in arguments:
        if (~argument.rows.isfinite() if infinite else argument.rows.isnan()).any():
            what = "NaN or infinity" if infinite else "NaN"
            raise ValueError(f"{argument.name} holds {what}. To leave out missing samples, pass nan_policy='omit'.")


def _f_scale(value: Any, loss: Loss, convert: Converter, batch: Shape) -> Tensor | None:
    if loss is None or loss is PoissonCost:
        return None
    scale = convert("f_scale", value)
    if broadcast(scale.shape, batch) != batch:
        raise ValueError(f"f_scale has shape {tuple(scale.shape)}, which does not broadcast to the batch {batch}.")
    if not ((scale > 0) & (scale < math.inf)).all():
        raise ValueError(f"f_scale must be positive and finite, but is {value}.")
    return Argument.cut("f_scale", scale, scale.ndim, batch).rows.clone()
