"""Problems of Hock and Schittkowski (1981) whose objective is a sum of squares, up to a constant."""

from collections.abc import Callable
from math import inf, sqrt
from typing import NamedTuple

import torch

R2 = sqrt(2)


class Problem(NamedTuple):
    residuals: Callable
    start: list
    optimum: float  # The published least Σ r², without the constant.
    equal: Callable | None = None
    at_most: Callable | None = None
    lower: list | float = -inf
    upper: list | float = inf


def sin(x):
    return torch.sin(torch.as_tensor(x, dtype=None if torch.is_tensor(x) else torch.float64))


def rosenbrock(a, b):
    return [10 * (b - a**2), 1 - a]


def chain(a, b, c, d, e):
    return [a - b, b + c - 2, d - 1, e - 1]


def powers(a, b, c, d, e):
    return [a - b, c - 1, (d - 1) ** 2, (e - 1) ** 3]


def planes(a, b, c, d, e):
    return [a + 3 * b, c + d - 2 * e, b - e]


def _113(a, b, c, d, e, f, g, h, i, j):
    squares = [a + b / 2 - 7, 0.75**0.5 * (b - 6), c - 10, 2 * (d - 5), e - 3, R2 * (f - 1), 5**0.5 * g]
    return [*squares, 7**0.5 * (h - 11), R2 * (i - 10), j - 7]


def _113_at_most(a, b, c, d, e, f, g, h, i, j):
    return [
        4 * a + 5 * b - 3 * g + 9 * h - 105,
        10 * a - 8 * b - 17 * g + 2 * h,
        -8 * a + 2 * b + 5 * i - 2 * j - 12,
        3 * (a - 2) ** 2 + 4 * (b - 3) ** 2 + 2 * c**2 - 7 * d - 120,
        5 * a**2 + 8 * b + (c - 6) ** 2 - 2 * d - 40,
        0.5 * (a - 8) ** 2 + 2 * (b - 4) ** 2 + 3 * e**2 - f - 30,
        a**2 + 2 * (b - 2) ** 2 - 2 * a * b + 14 * e - 6 * f,
        -3 * a + 6 * b + 12 * (i - 8) ** 2 - 7 * j,
    ]


PROBLEMS = {
    6: Problem(lambda a, b: [1 - a], [-1.2, 1], 0, lambda a, b: [10 * (b - a**2)]),
    11: Problem(lambda a, b: [a - 5, b], [4.9, 0.1], 25 - 8.498464223, None, lambda a, b: [a**2 - b]),
    12: Problem(
        lambda a, b: [(a - b - 7) / R2, (b - 14) / R2], [0, 0], 122.5 - 30, None, lambda a, b: [4 * a**2 + b**2 - 25]
    ),
    13: Problem(lambda a, b: [a - 2, b], [-2, -2], 1, None, lambda a, b: [b - (1 - a) ** 3], 0),
    14: Problem(
        lambda a, b: [a - 2, b - 1],
        [2, 2],
        9 - 2.875 * 7**0.5,
        lambda a, b: [a - 2 * b + 1],
        lambda a, b: [a**2 / 4 + b**2 - 1],
    ),
    15: Problem(rosenbrock, [-2, 1], 306.5, None, lambda a, b: [1 - a * b, -a - b**2], upper=[0.5, inf]),
    16: Problem(rosenbrock, [-2, 1], 0.25, None, lambda a, b: [-a - b**2, -(a**2) - b], [-0.5, -inf], [0.5, 1]),
    17: Problem(rosenbrock, [-2, 1], 1, None, lambda a, b: [a - b**2, b - a**2], [-0.5, -inf], [0.5, 1]),
    18: Problem(lambda a, b: [0.1 * a, b], [2, 2], 5, None, lambda a, b: [25 - a * b, 25 - a**2 - b**2], [2, 0], 50),
    20: Problem(
        rosenbrock,
        [-2, 1],
        81.5 - 25 * 3**0.5,
        None,
        lambda a, b: [-a - b**2, -(a**2) - b, 1 - a**2 - b**2],
        [-0.5, -inf],
        [0.5, inf],
    ),
    21: Problem(lambda a, b: [0.1 * a, b], [-1, -1], 0.04, None, lambda a, b: [10 - 10 * a + b], [2, -50], 50),
    22: Problem(lambda a, b: [a - 2, b - 1], [2, 2], 1, None, lambda a, b: [a + b - 2, a**2 - b]),
    23: Problem(
        lambda a, b: [a, b],
        [3, 1],
        2,
        None,
        lambda a, b: [1 - a - b, 1 - a**2 - b**2, 9 - 9 * a**2 - b**2, b - a**2, a - b**2],
        -50,
        50,
    ),
    26: Problem(lambda a, b, c: [a - b, (b - c) ** 2], [-2.6, 2, 2], 0, lambda a, b, c: [(1 + b**2) * a + c**4 - 3]),
    27: Problem(lambda a, b, c: [0.1 * (a - 1), b - a**2], [2, 2, 2], 0.04, lambda a, b, c: [a + c**2 + 1]),
    28: Problem(lambda a, b, c: [a + b, b + c], [-4, 1, 1], 0, lambda a, b, c: [a + 2 * b + 3 * c - 1]),
    30: Problem(lambda a, b, c: [a, b, c], [1, 1, 1], 1, None, lambda a, b, c: [1 - a**2 - b**2], [1, -10, -10], 10),
    31: Problem(
        lambda a, b, c: [3 * a, b, 3 * c], [1, 1, 1], 6, None, lambda a, b, c: [1 - a * b], [-10, 1, -10], [10, 10, 1]
    ),
    32: Problem(
        lambda a, b, c: [a + 3 * b + c, 2 * (a - b)],
        [0.1, 0.7, 0.2],
        1,
        lambda a, b, c: [1 - a - b - c],
        lambda a, b, c: [3 + a**3 - 6 * b - 4 * c],
        0,
    ),
    42: Problem(
        lambda a, b, c, d: [a - 1, b - 2, c - 3, d - 4],
        [1] * 4,
        28 - 10 * R2,
        lambda a, b, c, d: [a - 2, c**2 + d**2 - 2],
    ),
    43: Problem(
        lambda a, b, c, d: [a - 2.5, b - 2.5, R2 * (c - 5.25), d + 3.5],
        [0] * 4,
        79.875 - 44,
        None,
        lambda a, b, c, d: [
            a**2 + b**2 + c**2 + d**2 + a - b + c - d - 8,
            a**2 + 2 * b**2 + c**2 + 2 * d**2 - a - d - 10,
            2 * a**2 + b**2 + c**2 + 2 * a - b - d - 5,
        ],
    ),
    46: Problem(
        powers, [R2 / 2, 1.75, 0.5, 2, 2], 0, lambda a, b, c, d, e: [a**2 * d + sin(d - e) - 1, b + c**4 * d**2 - 2]
    ),
    48: Problem(
        lambda a, b, c, d, e: [a - 1, b - c, d - e],
        [3, 5, -3, 2, -2],
        0,
        lambda a, b, c, d, e: [a + b + c + d + e - 5, c - 2 * (d + e) + 3],
    ),
    49: Problem(powers, [10, 7, 2, -3, 0.8], 0, lambda a, b, c, d, e: [a + b + c + 4 * d - 7, c + 5 * e - 6]),
    50: Problem(
        lambda a, b, c, d, e: [a - b, b - c, (c - d) ** 2, d - e],
        [35, -31, 11, 5, -5],
        0,
        lambda a, b, c, d, e: [a + 2 * b + 3 * c - 6, b + 2 * c + 3 * d - 6, c + 2 * d + 3 * e - 6],
    ),
    51: Problem(chain, [2.5, 0.5, 2, -1, 0.5], 0, lambda a, b, c, d, e: [a + 3 * b - 4, c + d - 2 * e, b - e]),
    52: Problem(lambda a, b, c, d, e: [4 * a - b, b + c - 2, d - 1, e - 1], [2] * 5, 1859 / 349, planes),
    53: Problem(chain, [2] * 5, 176 / 43, planes, None, -10, 10),
    60: Problem(
        lambda a, b, c: [a - 1, a - b, (b - c) ** 2],
        [2] * 3,
        0.03256820025,
        lambda a, b, c: [a * (1 + b**2) + c**4 - 4 - 3 * R2],
        None,
        -10,
        10,
    ),
    61: Problem(
        lambda a, b, c: [2 * a - 8.25, R2 * (b + 4), R2 * (c - 6)],
        [0] * 3,
        172.0625 - 143.6461422,
        lambda a, b, c: [3 * a - 2 * b**2 - 7, 4 * a - c**2 - 11],
    ),
    65: Problem(
        lambda a, b, c: [a - b, (a + b - 10) / 3, c - 5],
        [-5, 5, 0],
        0.9535288567,
        None,
        lambda a, b, c: [a**2 + b**2 + c**2 - 48],
        [-4.5, -4.5, -5],
        [4.5, 4.5, 5],
    ),
    77: Problem(
        lambda a, b, c, d, e: [a - 1, *powers(a, b, c, d, e)],
        [2] * 5,
        0.24150513,
        lambda a, b, c, d, e: [a**2 * d + sin(d - e) - 2 * R2, b + c**4 * d**2 - 8 - R2],
    ),
    79: Problem(
        lambda a, b, c, d, e: [a - 1, a - b, b - c, (c - d) ** 2, (d - e) ** 2],
        [2] * 5,
        0.0787768209,
        lambda a, b, c, d, e: [a + b**2 + c**3 - 2 - 3 * R2, b - c**2 + d + 2 - 2 * R2, a * e - 2],
    ),
    113: Problem(_113, [2, 3, 5, 5, 1, 2, 7, 3, 6, 10], 24.3062091 + 76 - 45, None, _113_at_most),
}
