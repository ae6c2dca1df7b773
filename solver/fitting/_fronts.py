"""The two public functions, which read SciPy's arguments into a task."""

from __future__ import annotations

import inspect
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from solver._messages import caller
from solver._uncompiled import uncompiled

from ._arrays import Argument, Converter, Shape, broadcast, is_array, leaves
from ._batch_axes import arrays_among, constants_among, cut_along_batch
from ._by_sample import by_sample
from ._losses import Loss, PoissonCost, resolve_loss
from ._memo import MEMO
from ._objective import Residual, Task
from ._result import CurveFit, Fit
from ._samples import curve_residual, read_sigma
from ._solve import Settings, solve
from ._starts import read_starts
from ._trial import as_residuals
from ._unknowns import Unknowns

F = TypeVar("F", bound=Fit)
_PREDICTORS = range(2, 65)  # How many rows of x a model might take, which a batch of that length could be mistaken for.


@uncompiled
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
        xdata: The predictors, or a tuple or dict of arrays of them. Leading axes that fit the batch are cut along it.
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
    convert = Converter(p0, xdata, ydata, sigma).seeing(bounds, f_scale, starts)
    y = convert("y", ydata)
    if kind is PoissonCost and (sigma is not None or y.is_complex()):
        raise ValueError("loss='poisson' takes real counts, which give their own noise, and so no sigma.")
    names = _parameter_names(f)
    unknowns, limits = _parameters(f, names, p0, bounds, tuple(y.shape), convert)
    model, predictors, constants = _model(f, xdata, tuple(y.shape), unknowns, convert)
    samples = Argument.cut("y", y, y.ndim - 1, unknowns.batch)
    if nan_policy == "raise" or (check_finite and nan_policy is None):
        _refuse_missing([samples, *predictors], infinite=nan_policy is None)
    noise = None if sigma is None else read_sigma(convert("sigma", sigma), (*unknowns.batch, y.shape[-1]))
    residual, data, share = curve_residual(model, samples, predictors, noise, nan_policy == "omit", kind is PoissonCost)
    key, scale = ("curve_fit", constants), _f_scale(f_scale, kind, convert, unknowns.batch)
    task = Task("f", f, residual, key, unknowns, data, limits, kind, scale, settings.pure)
    fit = _fit(CurveFit, task, settings, convert, starts, share, not (absolute_sigma or kind is PoissonCost), names)
    if y.ndim > 1 and y.shape[-1] == 1 < len(unknowns.coordinate_names()):
        warnings.warn(
            f"y has shape {tuple(y.shape)}, so each curve has one sample for several parameters. The samples lie along "
            "the last axis; if x and y are columns, pass x[..., 0] and y[..., 0].",
            RuntimeWarning,
            stacklevel=caller(),
        )
    return fit


@uncompiled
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
        args: Further arguments of `fun`. An array or a group whose leading axes fit the batch is cut along it, also
            inside a dict, a tuple or a list.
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
    keywords = list(kwargs or {})
    given = [leaves(f"args[{i}]", x) for i, x in enumerate(args)]
    given += [leaves(f"kwargs[{key!r}]", x) for key, x in (kwargs or {}).items()]
    named, nests = {name: x for own, _ in given for name, x in own.items()}, [nest for _, nest in given]
    positions = len(args)
    convert = Converter(x0, *[x for x in named.values() if is_array(x)]).seeing(bounds, f_scale, starts)
    unknowns = Unknowns("x0", x0, convert, None, batch_ndim)
    arrays, fill = arrays_among(named, convert, keep_integers=True)

    def residual(x: Sequence[Tensor], values: Sequence[Any]) -> Tensor:
        entries = fill(values)
        given = [nest(entries) for nest in nests]
        rest = dict(zip(keywords, given[positions:]))
        return as_residuals("fun", unknowns.call(lambda x: fun(x, *given[:positions], **rest), x))

    key = ("least_squares", constants_among(named, arrays), id(unknowns.module))
    data = cut_along_batch("fun", fun, key, residual, unknowns, arrays)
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


def _parameters(
    f: Any, names: Sequence[str], p0: Any, bounds: Any, y: Shape, convert: Converter
) -> tuple[Unknowns, tuple[Tensor, Tensor] | None]:
    """The unknowns of a curve whose data have the shape `y`, and their bounds."""
    if p0 is None and not names:
        raise ValueError("The number of f's parameters cannot be read from its signature; give p0.")
    start = torch.atleast_1d(convert.vector("p0", [1.0] * len(names) if p0 is None else p0))
    _check_count(f, names, start)
    if not y or not y[-1] or (batch := broadcast(y[:-1], start.shape[:-1])) is None:
        raise ValueError(
            f"y has shape {y} and p0 has shape {tuple(start.shape)}. They must be (..., samples) and "
            "(..., parameters), with leading axes that broadcast."
        )
    unknowns = Unknowns("p0", start, convert, batch, None)
    limits = unknowns.bounds(bounds, convert)
    if p0 is None and limits is not None:
        unknowns.parts[0] = unknowns.parts[0]._replace(rows=_inside(*limits))
    return unknowns, limits


def _model(
    f: Any, xdata: Any, y: Shape, unknowns: Unknowns, convert: Converter
) -> tuple[Residual, list[Argument], Hashable]:
    """`f` as a function of the unknowns' tensors and the predictors' values; the predictors; and its constants."""
    named, nest = leaves("x", _listed(xdata))
    for name, x in named.items():
        if getattr(getattr(x, "dtype", None), "kind", None) in ("m", "M"):
            raise TypeError(f"{name} is {x.dtype}. Convert it to numbers, as in (t - t[0]) / np.timedelta64(1, 's').")
    arrays, fill = arrays_among(named, convert, keep_integers=False)
    keys, constants = [key for key, _, _ in arrays], constants_among(named, arrays)
    plain = all(x.shape == y[-1:] for _, x, _ in arrays)  # Then one value is a constant model, and no misread x.

    def model(p: Sequence[Tensor], values: Sequence[Any]) -> Tensor:
        result = as_residuals("f", f(nest(fill(values)), *unknowns.values(p).unbind()))
        if not result.ndim and plain and all(x.ndim for x in values):
            return result.expand(y[-1])
        if result.shape != y[-1:]:
            given = ", ".join(f"{key} of shape {tuple(x.shape)}" for key, x in zip(keys, values))
            raise ValueError(
                f"f returned shape {tuple(result.shape)} for {given or 'x'}, but y has shape {y}, and so needs "
                f"{y[-1:]}. The samples lie along the last axis of y, and any axes before that are a batch; transpose "
                "y if its samples come first."
            )
        return result

    return model, cut_along_batch("f", f, (constants, y[-1]), model, unknowns, arrays, _PREDICTORS), constants


def _listed(x: Any) -> Any:
    """Nested sequences of numbers as lists, since SciPy reads them all as arrays."""
    if isinstance(x, np.ndarray) and x.dtype == object and is_array(x.tolist()):
        return np.array(x.tolist())
    if type(x) not in (list, tuple, range) or any(map(is_array, x)):
        return x
    return listed if is_array(listed := [_listed(item) for item in x]) else x


def _parameter_names(f: Any) -> list[str]:
    """The names of the parameters of `f` after x, or none if its signature does not tell."""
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
        try:  # Further parameters may have defaults.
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
