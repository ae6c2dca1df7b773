"""Pose graphs, their uncertainty, and scenes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from torch import Tensor

from solver.io import BALProblem, PoseGraph, Reconstruction
from solver.io._starts import parts
from solver.lie import se3

from . import _canvas as canvas
from ._canvas import Figure

_MOST_POINTS = 100_000  # More only slow the drawing.


def _places(data: PoseGraph) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rotations, positions and landmarks; those without a vertex line stand where a solve would start them."""
    poses, landmarks = data._start()
    rotations, positions = parts(poses)
    return rotations.numpy(), positions.numpy(), landmarks.numpy().reshape(-1, data.dim)


def _draw_graph(ax: Any, data: PoseGraph, rejected: Any, dim: int) -> np.ndarray:
    positions, landmarks = (points[:, :dim] for points in _places(data)[1:])
    out = np.zeros(len(data.edges), bool) if rejected is None else canvas.to_numpy(rejected)
    if out.dtype != bool or out.shape != (len(data.edges),):
        raise ValueError(f"rejected must be a mask of {len(data.edges)} edges, not {out.dtype} of shape {out.shape}.")
    width = float(np.clip(30 / math.sqrt(len(data.edges) + 1), 0.35, 1.5))
    seen = np.stack([positions[data.sightings[:, 0]], landmarks[data.sightings[:, 1]]], axis=1)
    canvas.segments(ax, seen, color=canvas.GREEN, linewidth=0.3, alpha=0.25)
    for rows, label, color, alpha in (
        (out, "rejected", canvas.RED, 0.3),
        (~out & ~data.odometry, "loop closures", canvas.SKY, 0.8),
        (~out & data.odometry, "odometry", canvas.BLUE, 1.0),
    ):
        canvas.segments(ax, positions[data.edges[rows]], color=color, linewidth=width, alpha=alpha, label=label)
    if len(positions) <= 200:
        ax.scatter(*positions.T, s=8, color=canvas.BLUE, zorder=3)
    if len(landmarks):
        ax.scatter(*landmarks.T, s=24, marker="*", color=canvas.GREEN, label="landmarks", zorder=3)
    return np.concatenate([positions, landmarks])


def graph(
    before: PoseGraph,
    after: PoseGraph | None = None,
    *,
    rejected: np.ndarray | Tensor | None = None,
    ax: Any = None,
    title: str | None = None,
) -> Figure:
    """A pose graph, or two side by side. `rejected`, a (K,) mask, marks edges of the last one as outliers."""
    if after is None:
        ax = canvas.axes(ax, before.dim)
        canvas.frame(ax, _draw_graph(ax, before, rejected, before.dim))
        return canvas.finish(ax, title)
    if ax is not None:
        raise ValueError("Two graphs need two panels; call graph once for each of your axes.")
    figure = canvas.new_figure(2)
    graph(before, ax=canvas.panel(figure, 2, 0, before.dim), title="before")
    graph(after, rejected=rejected, ax=canvas.panel(figure, 2, 1, after.dim), title="after")
    if title is not None:
        figure.suptitle(" ").set(**canvas.plain(title))
    return figure


def ellipses(
    data: PoseGraph,
    covariance: np.ndarray | Tensor,
    landmark_covariance: np.ndarray | Tensor | None = None,
    *,
    confidence: float = 0.95,
    every: int | None = None,
    ax: Any = None,
    title: str | None = None,
) -> Figure:
    """A graph seen from above, with the region that holds each position with probability `confidence`.

    `covariance` is `optimizer.covariance("poses")[0]`, (N, dof, dof) in the poses' own frames, and
    `landmark_covariance` is (M, dim, dim). Every `every`-th pose gets an ellipse; by default about 100 do.
    """
    if not 0 < confidence < 1 or (every is not None and every < 1):
        raise ValueError(f"Need 0 < confidence < 1 and every >= 1, but got {confidence} and {every}.")
    ax, (rotations, positions, landmarks), dim = canvas.axes(ax), _places(data), data.dim
    local = _blocks("covariance", covariance, len(positions), 3 * dim - 3)[:, :dim, :dim]
    world, chosen = rotations @ local @ rotations.transpose(0, 2, 1), slice(0, None, every or -(-len(positions) // 100))
    centres, blocks = positions[chosen, :2], world[chosen, :2, :2]
    if landmark_covariance is not None:
        more = _blocks("landmark_covariance", landmark_covariance, len(landmarks), dim)
        centres, blocks = np.concatenate([centres, landmarks[:, :2]]), np.concatenate([blocks, more[:, :2, :2]])
    blocks = -2 * math.log1p(-confidence) * blocks  # The quantile of χ² with two degrees of freedom.
    squares, directions = np.linalg.eigh(blocks)
    minor, major = 2 * np.sqrt(squares.clip(min=0)).T
    angles = np.degrees(np.arctan2(directions[:, 1, 1], directions[:, 0, 1]))
    style = {"facecolor": "none", "edgecolor": canvas.ORANGE, "linewidth": 0.9, "zorder": 4}
    ax.add_collection(
        canvas.EllipseCollection(
            major, minor, angles, units="xy", offsets=centres, offset_transform=ax.transData, **style
        ),
        autolim=False,
    )
    ax.plot([], [], color=canvas.ORANGE, label=f"{100 * confidence:g}% region")
    reach = np.sqrt(blocks.diagonal(axis1=1, axis2=2).clip(min=0))
    canvas.frame(ax, np.concatenate([_draw_graph(ax, data, None, 2), centres - reach, centres + reach]))
    return canvas.finish(ax, title)


def _blocks(name: str, values: Any, count: int, size: int) -> np.ndarray:
    blocks = canvas.to_numpy(values)
    if blocks.shape not in ((count, size, size), (1, count, size, size)):
        raise ValueError(f"{name} must have shape {(count, size, size)} for this graph, not {blocks.shape}.")
    return blocks.reshape(count, size, size)


def scene(data: BALProblem | Reconstruction, *, ax: Any = None, title: str | None = None) -> Figure:
    """Cameras and points, with the cameras' mean up direction upwards. The furthest points are left out of view."""
    ax, poses = canvas.axes(ax, 3), se3.inverse(data.camera_from_world()).numpy()
    # In BAL a camera looks along −z with y up; in COLMAP along +z with y down.
    rotations = poses[:, :, :3] * ([1, -1, -1] if isinstance(data, BALProblem) else 1)
    up = -rotations[:, :, 1].sum(0)
    order = np.roll([0, 1, 2], 2 - np.abs(up).argmax())
    centres, rotations = poses[:, order, 3], rotations[:, order]
    shown = np.arange(0, len(data.points), len(data.points) // _MOST_POINTS + 1)
    points, colors = data.points[shown][:, order], None
    inside = np.ones(len(points), bool)
    if len(points):
        # Points that were seen from nearly one place lie arbitrarily far away.
        distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
        inside = distances <= 2 * np.quantile(distances, 0.75)
    if isinstance(data, Reconstruction) and (data.colors != data.colors[:1]).any():
        colors = 0.8 / 255 * data.colors[shown][inside]  # Darker, so that white points show.
    label = "points" if inside.all() else f"points ({(~inside).mean():.1%} out of view)"
    size = float(np.clip(4000 / (len(points) + 1), 0.3, 8))
    ax.scatter(*points[inside].T, s=size, c=canvas.GREY if colors is None else colors, depthshade=False, label=label)

    every = np.concatenate([points[inside], centres])
    corners = np.array([[0, 0, 0], [-0.6, -0.45, 1], [0.6, -0.45, 1], [0.6, 0.45, 1], [-0.6, 0.45, 1]])
    depth = 0.04 * (np.ptp(every, axis=0).max() or 1)
    pyramids = centres[:, None] + depth * corners @ rotations.transpose(0, 2, 1)
    sides = pyramids[:, [[0, 1], [0, 2], [0, 3], [0, 4], [1, 2], [2, 3], [3, 4], [4, 1]]].reshape(-1, 2, 3)
    canvas.segments(ax, sides, color=canvas.RED, linewidth=0.7, label="cameras", zorder=5)
    ax.computed_zorder = False
    canvas.frame(ax, every, "".join("xyz"[axis] for axis in order))
    if up[order[2]] < 0:  # Reversing two axes turns the scene over without mirroring it.
        ax.invert_yaxis()
        ax.invert_zaxis()
    return canvas.finish(ax, title)
