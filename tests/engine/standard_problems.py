"""Problems of Moré, Garbow and Hillstrom, "Testing unconstrained optimization software" (1981).

The three that NIST took over are left out, so the damping rule's constants were not chosen on any of these.
"""

import math

import torch

from tests.problems import F64, tensor

PROBLEMS = {}  # By name: the residual of (B, n) unknowns, the start, and the published minima of the sum of squares.


def problem(start, *minima):
    def register(residual):
        PROBLEMS[residual.__name__] = residual, [float(x) for x in start], minima
        return residual

    return register


def upto(n):
    return torch.arange(1, n + 1, dtype=F64)


def by_entry(function):
    """The function gets each unknown as a column, and may give a list of such."""

    def residual(x):
        result = function(*x.split(1, 1))
        return torch.cat(result, 1) if isinstance(result, list) else result

    residual.__name__ = function.__name__
    return residual


def neighbours(x):
    return torch.cat([0 * x[:, :1], x[:, :-1]], 1), torch.cat([x[:, 1:], 0 * x[:, :1]], 1)


@problem([-1.2, 1], 0)
@by_entry
def rosenbrock(a, b):
    return [10 * (b - a**2), 1 - a]


@problem([0.5, -2], 0, 48.9842)
@by_entry
def freudenstein_roth(a, b):
    return [-13 + a + ((5 - b) * b - 2) * b, -29 + a + ((b + 1) * b - 14) * b]


@problem([0, 1], 0)
@by_entry
def powell_badly_scaled(a, b):
    return [1e4 * a * b - 1, (-a).exp() + (-b).exp() - 1.0001]


@problem([1, 1], 0)
@by_entry
def brown_badly_scaled(a, b):
    return [a - 1e6, b - 2e-6, a * b - 2]


@problem([1, 1], 0)
@by_entry
def beale(a, b):
    return [1.5 - a * (1 - b), 2.25 - a * (1 - b**2), 2.625 - a * (1 - b**3)]


@problem([0.3, 0.4], 124.362)
@by_entry
def jennrich_sampson(a, b):
    return 2 + 2 * upto(10) - (upto(10) * a).exp() - (upto(10) * b).exp()


@problem([-1, 0, 0], 0)
@by_entry
def helical_valley(a, b, c):
    turns = (b / a).atan() / (2 * math.pi) + torch.where(a < 0, 0.5, 0.0)
    return [10 * (c - 10 * turns), 10 * ((a**2 + b**2).sqrt() - 1), c]


@problem([1, 1, 1], 8.21487e-3)
@by_entry
def bard(a, b, c):
    y = tensor([0.14, 0.18, 0.22, 0.25, 0.29, 0.32, 0.35, 0.39, 0.37, 0.58, 0.73, 0.96, 1.34, 2.10, 4.39])
    u, v = upto(15), 16 - upto(15)
    return y - a - u / (v * b + u.minimum(v) * c)


@problem([0.4, 1, 0], 1.12793e-8)
@by_entry
def gaussian(a, b, c):
    half = [0.0009, 0.0044, 0.0175, 0.0540, 0.1295, 0.2420, 0.3521]
    return a * (-b * ((8 - upto(15)) / 2 - c) ** 2 / 2).exp() - tensor([*half, 0.3989, *half[::-1]])


@problem([5, 2.5, 0.15], 0)
@by_entry
def gulf(a, b, c):
    t = upto(10) / 100
    return (-((25 + (-50 * t.log()) ** (2 / 3) - b).abs() ** c) / a).exp() - t


@problem([0, 10, 20], 0)
@by_entry
def box(a, b, c):
    t = upto(10) / 10
    return (-t * a).exp() - (-t * b).exp() - c * ((-t).exp() - (-10 * t).exp())


@problem([3, -1, 0, 1], 0)
@by_entry
def powell_singular(a, b, c, d):
    return [a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2]


@problem([-3, -1, -3, -1], 0)
@by_entry
def wood(a, b, c, d):
    return [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c, 10**0.5 * (b + d - 2), (b - d) / 10**0.5]


@problem([25, 5, -5, -1], 85822.2)
@by_entry
def brown_dennis(a, b, c, d):
    t = upto(20) / 5
    return (a + t * b - t.exp()) ** 2 + (c + d * t.sin() - t.cos()) ** 2


@problem([1, 2, 1, 1, 1, 1], 0, 5.65565e-3)
@by_entry
def biggs(a, b, c, d, e, f):
    t = upto(13) / 10
    y = (-t).exp() - 5 * (-10 * t).exp() + 3 * (-4 * t).exp()
    return c * (-t * a).exp() - d * (-t * b).exp() + f * (-t * e).exp() - y


@problem([0] * 9, 1.39976e-6)
def watson(x):
    powers = (upto(29) / 29) ** torch.arange(9)[:, None]
    fit = (x[:, 1:] * upto(8)) @ powers[:-1] - (x @ powers) ** 2 - 1
    return torch.cat([fit, x[:, :1], x[:, 1:2] - x[:, :1] ** 2 - 1], 1)


@problem(upto(10), 7.08765e-5)
def penalty_1(x):
    return torch.cat([1e-5**0.5 * (x - 1), x.square().sum(1, keepdim=True) - 0.25], 1)


@problem([0.5] * 4, 9.37629e-6)
def penalty_2(x):
    e, y = (x / 10).exp(), (upto(4) / 10).exp()
    soft = 1e-5**0.5 * torch.cat([e[:, 1:] + e[:, :-1] - y[1:] - y[:-1], e[:, 1:] - math.exp(-0.1)], 1)
    return torch.cat([x[:, :1] - 0.2, soft, ((5 - upto(4)) * x**2).sum(1, keepdim=True) - 1], 1)


@problem(1 - upto(10) / 10, 0)
def variably_dimensioned(x):
    weighted = (upto(10) * (x - 1)).sum(1, keepdim=True)
    return torch.cat([x - 1, weighted, weighted**2], 1)


@problem([0.1] * 10, 0, 2.79506e-5)
def trigonometric(x):
    return 10 - x.cos().sum(1, keepdim=True) + upto(10) * (1 - x.cos()) - x.sin()


@problem([0.5] * 10, 0, 1)
def brown_almost_linear(x):
    return torch.cat([x[:, :-1] + x.sum(1, keepdim=True) - 11, math.prod(x.split(1, 1)) - 1], 1)


@problem(upto(10) / 11 * (upto(10) / 11 - 1), 0)
def boundary_value(x):
    return 2 * x - sum(neighbours(x)) + (x + upto(10) / 11 + 1) ** 3 / (2 * 11**2)


@problem([-1] * 10, 0)
def broyden_tridiagonal(x):
    before, after = neighbours(x)
    return (3 - 2 * x) * x - before - 2 * after + 1


@problem([1] * 5, 5)
def linear_full_rank(x):
    return torch.cat([x, 0 * x], 1) - x.sum(1, keepdim=True) / 5 - 1


@problem([1] * 5, 90 / 42)
def linear_rank_1(x):
    return upto(10) * (upto(5) * x).sum(1, keepdim=True) - 1


@problem(upto(8) / 9, 3.51687e-3)
def chebyquad(x):
    polynomials = [1 + 0 * x, 2 * x - 1]
    for _ in range(7):
        polynomials.append(2 * (2 * x - 1) * polynomials[-1] - polynomials[-2])
    integrals = tensor([0 if i % 2 else -1 / (i * i - 1) for i in range(1, 9)])
    return torch.stack(polynomials[1:], 1).mean(2) - integrals
