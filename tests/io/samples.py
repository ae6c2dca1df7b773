"""Small generated files of every format, with the values that went into them. Nothing here uses the writers."""

import dataclasses
import warnings

import numpy as np
import torch
from scipy.spatial.transform import Rotation

import solver as th

INTRINSICS = {
    "SIMPLE_PINHOLE": [500.0, 320, 240],
    "PINHOLE": [500.0, 520, 320, 240],
    "SIMPLE_RADIAL": [500.0, 320, 240, 0.05],
    "RADIAL": [500.0, 320, 240, 0.05, -0.02],
    "OPENCV": [500.0, 520, 320, 240, 0.05, -0.02, 0.003, -0.004],
}


def line(*fields):
    return " ".join(str(x) for field in fields for x in np.ravel(field).tolist()) + "\n"


def _information(rng, size):
    root = np.eye(size) * 3 + rng.normal(size=(size, size)) * 0.3
    return (root.T @ root)[np.triu_indices(size)].round(4)


def graph_text(dim, *, toro=False, landmarks=False, noise=0.02, seed=0, count=6):
    """A loop with one chord. With noise 0 the measurements agree exactly with the vertices."""
    rng = np.random.default_rng(seed)
    places = rng.normal(size=(count, 3)) * [2, 2, 2 * (dim == 3)]
    turns = Rotation.from_rotvec(rng.normal(size=(count, 3)) * [dim == 3, dim == 3, 1])

    def pose(turn, place):
        if dim == 2:
            return [*place[:2], turn.as_rotvec()[2]]
        return [*place, *(turn.as_euler("ZYX")[::-1] if toro else turn.as_quat())]

    kind = str(dim) if toro else "_SE2" if dim == 2 else "_SE3:QUAT"
    text = "".join(line("VERTEX" + kind, i, pose(turns[i], places[i])) for i in range(count))
    for i, j in [*((i, i + 1) for i in range(count - 1)), (count - 1, 0), (1, 4)]:
        step = turns[i].inv().apply(places[j] - places[i]) + noise * rng.normal(size=3)
        turn = turns[i].inv() * turns[j] * Rotation.from_rotvec([0, 0, noise * rng.normal()])
        information = _information(rng, 3 * dim - 3)
        information = information[[0, 1, 3, 5, 2, 4]] if toro and dim == 2 else information
        text += line("EDGE" + kind, i, j, pose(turn, step), information)
    if landmarks:
        mount, lever = (Rotation.from_rotvec([0.3, -0.2, 0.5]), [0.1, 0.2, 0.3]) if dim == 3 else (turns[0] ** 0, 0)
        text += line("PARAMS_SE3OFFSET", 7, lever, mount.as_quat()) * (dim == 3)
        for k, point in enumerate(rng.normal(size=(2, 3)) * [3, 3, 3 * (dim == 3)]):
            text += line("VERTEX_XY" if dim == 2 else "VERTEX_TRACKXYZ", 100 + k, point[:dim])
            for i in (k, k + 2):
                seen = mount.inv().apply(turns[i].inv().apply(point - places[i]) - lever) + noise * rng.normal(size=3)
                head = ["EDGE_SE2_XY", i, 100 + k] if dim == 2 else ["EDGE_SE3_TRACKXYZ", i, 100 + k, 7]
                text += line(*head, seen[:dim], _information(rng, dim))
    return text


def bal_text(noise=0.5, cameras=3, points=12, seed=0):
    rng = np.random.default_rng(seed)
    parameters = rng.normal(size=(cameras, 9)) * [0.2, 0.2, 0.2, 1, 1, 0.3, 10, 0.01, 0.001]
    parameters += [0, 0, 0, 0, 0, -6, 400, 0, 0]
    places = rng.normal(size=(points, 3))
    text = line(cameras, points, cameras * points)
    for j, place in enumerate(places):
        for i, camera in enumerate(parameters):
            seen = Rotation.from_rotvec(camera[:3]).apply(place) + camera[3:6]
            p = -seen[:2] / seen[2]
            pixel = camera[6] * (1 + camera[7] * (p @ p) + camera[8] * (p @ p) ** 2) * p
            text += line(i, j, pixel + noise * rng.normal(size=2))
    return text + "".join(map(line, [*parameters.ravel(), *places.ravel()]))


def _project(model, c, x, y):
    fx, fy, cx, cy, *rest = c if model in ("PINHOLE", "OPENCV") else [c[0], *c]
    k1, k2, p1, p2 = [*rest, 0, 0, 0, 0][:4]
    r2 = x * x + y * y
    d = 1 + k1 * r2 + k2 * r2 * r2
    u, v = x * d + 2 * p1 * x * y + p2 * (r2 + 2 * x * x), y * d + 2 * p2 * x * y + p1 * (r2 + 2 * y * y)
    return np.array([fx * u + cx, fy * v + cy])


def colmap_texts(models=("SIMPLE_RADIAL",), noise=0.5, points=10, each=3, seed=0):
    """`each` images share a camera. Every image has one spare keypoint, and one more image has none."""
    rng = np.random.default_rng(seed)
    places, images = rng.normal(size=(points, 3)), ""
    for i in range(each * len(models)):
        turn, shift = Rotation.from_rotvec(rng.normal(size=3) * 0.4), rng.normal(size=3) * 0.7 + [0, 0, 6]
        images += line(10 + i, np.roll(turn.as_quat(), 1), shift, 3 + i // each, f"view#{i}.jpg") + "1.5 2.5 -1"
        for j, seen in enumerate(turn.apply(places) + shift):
            pixel = _project(models[i // each], INTRINSICS[models[i // each]], *seen[:2] / seen[2])
            images += " " + line(pixel + noise * rng.normal(size=2), 900 - j)[:-1]
        images += "\n" + (line(5, 1, 0, 0, 0, 0, 0, 4, 3, "unseen.jpg") + "\n") * (i == 0)
    tracks = [[(10 + i, 1 + j) for i in reversed(range(each * len(models)))] for j in range(points)]
    return {
        "cameras.txt": "".join(line(3 + k, model, 640, 480, INTRINSICS[model]) for k, model in enumerate(models)),
        "images.txt": images,
        "points3D.txt": "".join(line(900 - j, places[j], j, 128, 255, 0.25, tracks[j]) for j in range(points)),
    }


def bundler_text():
    """The scene of `bal_text`, and one more camera that is not registered."""
    lines = [np.array(row.split(), float) for row in bal_text().splitlines()]
    seen, (cameras, places) = np.array(lines[1:37]), np.split(np.ravel(lines[37:]), [27])
    text = "# Bundle file v0.3\n4 12\n"
    for c in cameras.reshape(3, 9):
        text += "".join(map(line, [c[6:], *Rotation.from_rotvec(c[:3]).as_matrix(), c[3:6]]))
    text += "0 0 0\n" * 5
    for j, place in enumerate(places.reshape(12, 3)):
        text += line(place) + line(j, 2, 255) + line(3, *(x for i in range(3) for x in (i, 7 * j, seen[3 * j + i, 2:])))
    return text


PRIORS = {
    2: "PARAMS_SE2OFFSET 0 0 0 0\nEDGE_PRIOR_SE2 1 1 2 0.3 4 1 0 5 0 6\nEDGE_PRIOR_SE2_XY 2 1 2 3 1 4\n"
    "EDGE_PRIOR_XY 100 1 2 3 1 4\nBR 1 101 0.3 2 0.0349 0.1\n",
    3: f"EDGE_SE3_PRIOR 1 7 1 2 3 0 0.6 0 0.8 {line(np.eye(6)[np.triu_indices(6)])}"
    "EDGE_SE3_PRIORXYZ 2 1 2 3 4 1 0 5 0 6\nEDGE_SE3_PRIORXY 3 1 2 3 1 4\n",
}


def rig_texts():
    """Two frames of a rig whose second camera is beside the first, and a frame that sees nothing."""
    texts = colmap_texts(["PINHOLE", "RADIAL"], each=2)
    rows = [row.split() for row in texts["images.txt"].splitlines() if row.endswith("jpg")]
    pose = {int(row[0]): row[1:8] for row in rows}
    frames = [(1, 10, 12), (2, 11, 13)]
    return texts | {
        "rigs.txt": "1 2 CAMERA 3 CAMERA 4 1 1 0 0 0 0.5 0 0\n",
        "frames.txt": "".join(line(f, 1, pose[a], "2 CAMERA 3", a, "CAMERA 4", b) for f, a, b in frames)
        + line(3, 1, pose[5], "1 CAMERA 3 5"),
    }


SAMPLES = {
    "g2o-2d": graph_text(2, landmarks=True) + "FIX 2 100\n",
    "g2o-3d": graph_text(3, landmarks=True),
    "toro-2d": graph_text(2, toro=True),
    "toro-3d": graph_text(3, toro=True),
    "bal": bal_text(),
    "colmap": colmap_texts(["OPENCV", "SIMPLE_PINHOLE"]),
}


def save(folder, content, change=str.encode):
    """Saves a file's text, or a folder's texts, as the bytes that `change` makes of them. Returns the path."""
    path = folder / "sample"
    if isinstance(content, dict):
        path.mkdir(exist_ok=True)
    for target, text in [(path / n, t) for n, t in content.items()] if isinstance(content, dict) else [(path, content)]:
        target.write_bytes(change(text))
    return path


def load(folder, content, **options):
    return th.io.read(save(folder, content), **options)


def assert_same(a, b, ignore=()):
    assert type(a) is type(b)
    for field in dataclasses.fields(a):
        if field.name not in ignore:
            np.testing.assert_equal(*(dataclasses.asdict(x)[field.name] for x in (a, b)), err_msg=field.name)


def cost(data, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", th.io.DataWarning)
        return data.objective(**options).error_metric().item()


def solve(data, iterations=100, **options):
    """The solved data and its cost."""
    objective = data.objective(**options)
    with torch.no_grad():
        info = th.LevenbergMarquardt(objective, max_iterations=iterations).optimize()
    return data.with_solution(objective), info.last_err.item()
