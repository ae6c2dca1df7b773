"""The records of pose graph files, and the ways in which they state their noise."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

NOISES = ("information", "covariance", "sqrt-information")
TORO_ORDER = [0, 1, 4, 2, 5, 3]  # Where xx xy xθ yy yθ θθ stand in TORO's xx xy yy θθ xθ yθ.


class Record(NamedTuple):
    """What follows a tag: ids, a value of `width` numbers, and the noise of `dof` residuals.

    `role` is a kind of vertex or a key of `KINDS`; an id beyond that kind's ends names a sensor offset. The noise is
    `dof` standard deviations if `sigmas`, and otherwise the upper triangle of a matrix. In the dialect "g2o" that is
    the information, in "toro" it is unless the user says otherwise, and in "isam" only the user can tell.
    """

    role: str
    dim: int | None
    ids: int
    width: int = 0
    dof: int = 0
    dialect: str = "g2o"
    sigmas: bool = False

    @property
    def noise_width(self) -> int:
        return self.dof if self.sigmas else self.dof * (self.dof + 1) // 2


# Of the tags for one role in one dialect, the first is written.
RECORDS = {
    "VERTEX_SE2": Record("poses", 2, 1, 3),
    "VERTEX_SE3:QUAT": Record("poses", 3, 1, 7),
    "VERTEX_XY": Record("landmarks", 2, 1, 2),
    "VERTEX_TRACKXYZ": Record("landmarks", 3, 1, 3),
    "PARAMS_SE2OFFSET": Record("offsets", 2, 1, 3),
    "PARAMS_SE3OFFSET": Record("offsets", 3, 1, 7),
    "EDGE_SE2": Record("edges", 2, 2, 3, 3),
    "EDGE_SE3:QUAT": Record("edges", 3, 2, 7, 6),
    "EDGE_SE2_XY": Record("sightings", 2, 2, 2, 2),
    "EDGE_SE3_TRACKXYZ": Record("sightings", 3, 3, 3, 3),
    "EDGE_PRIOR_SE2": Record("priors", 2, 1, 3, 3),
    "EDGE_SE3_PRIOR": Record("priors", 3, 2, 7, 6),
    "EDGE_PRIOR_SE2_XY": Record("positions", 2, 1, 2, 2),
    "EDGE_SE3_PRIORXYZ": Record("positions", 3, 1, 3, 3),
    "EDGE_SE3_PRIORXY": Record("horizontal_positions", 3, 1, 2, 2),
    "EDGE_PRIOR_XY": Record("landmark_priors", 2, 1, 2, 2),
    "FIX": Record("fixed", None, 1),
    "VERTEX2": Record("poses", 2, 1, 3, dialect="toro"),
    "VERTEX": Record("poses", 2, 1, 3, dialect="toro"),
    "VERTEX3": Record("poses", 3, 1, 6, dialect="toro"),
    "EDGE2": Record("edges", 2, 2, 3, 3, "toro"),
    "EDGE": Record("edges", 2, 2, 3, 3, "toro"),
    "EDGE3": Record("edges", 3, 2, 6, 6, "toro"),
    "EQUIV": Record("equivalent", None, 2, dialect="toro"),
    "BR": Record("bearing_ranges", 2, 2, 2, 2, "isam", sigmas=True),
    "ODOMETRY": Record("edges", 2, 2, 3, 3, "isam"),
    "LANDMARK": Record("sightings", 2, 2, 2, 2, "isam"),
    "LANDMARK2": Record("sightings", 2, 2, 2, 2, "isam"),
}


def tag_of(role: str, dim: int, dialect: str) -> str:
    """The tag to write. A role that the dialect lacks takes another's, so that nothing is lost."""
    tags = [tag for tag, record in RECORDS.items() if record.role == role and record.dim in (dim, None)]
    if not tags:
        raise ValueError(f"No record holds the {role} of a {dim}D graph.")
    return next((tag for tag in tags if RECORDS[tag].dialect == dialect), tags[0])


def symmetric(triangles: np.ndarray) -> np.ndarray:
    size = int((2 * triangles.shape[1]) ** 0.5)
    place = np.empty((size, size), int)
    i, j = np.triu_indices(size)
    place[i, j] = place[j, i] = np.arange(len(i))
    return triangles.take(place, axis=1)


def upper_triangles(matrices: np.ndarray) -> np.ndarray:
    i, j = np.triu_indices(matrices.shape[1])
    return matrices[:, i, j]


def information_order(triangles: np.ndarray) -> str:
    """The order of EDGE2's six numbers under which more matrices are positive definite; in a tie, TORO's."""

    def definite(numbers: np.ndarray) -> int:
        a, b, c, d, e, f = numbers.T
        with np.errstate(all="ignore"):
            minor = a * d - b * b
            return int(((a > 0) & (minor > 0) & (f * minor - a * e * e - d * c * c + 2 * b * c * e > 0)).sum())

    return "g2o" if definite(triangles) > definite(triangles[:, TORO_ORDER]) else "toro"


@np.errstate(all="ignore")
def to_information(numbers: np.ndarray, noise: str) -> np.ndarray:
    """The information's upper triangles, from "sigmas" or one of `NOISES`; not finite where there is none."""
    if noise == "information":
        return numbers
    if noise == "sigmas":
        return upper_triangles(np.where(numbers > 0, 1 / numbers**2, np.nan)[:, None] * np.eye(numbers.shape[1]))
    matrices = symmetric(numbers)
    if noise == "sqrt-information":
        return upper_triangles(np.triu(matrices).swapaxes(1, 2) @ np.triu(matrices))
    values, vectors = np.linalg.eigh(matrices)
    return upper_triangles(vectors / np.where(values > 0, values, np.nan)[:, None] @ vectors.swapaxes(1, 2))


def to_sigmas(information: np.ndarray) -> np.ndarray:
    """Standard deviations, in the digits that they were read with where those give the same information."""
    diagonal = information.diagonal(0, 1, 2)
    if (diagonal <= 0).any() or np.count_nonzero(information) > diagonal.size:
        raise ValueError("BR records hold standard deviations, so their information must be diagonal and positive.")
    sigmas = diagonal**-0.5
    short = np.char.mod("%.15g", sigmas).astype(float)
    return np.where(1 / short**2 == diagonal, short, sigmas)
