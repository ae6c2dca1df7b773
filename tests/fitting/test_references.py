"""Published results, with default options."""

import csv
import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import solver as th
from tests.problems import NIST

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("name", NIST)
def test_nist_values_and_standard_deviations(data, name):
    lines = data(f"nist/{name}.dat").read_text().splitlines()
    *starts, certified, deviations = np.array([x.split()[2:6] for x in lines if re.match(r"\s*b\d+\s*=", x)], float).T
    y, *x = np.loadtxt(lines[max(i for i, line in enumerate(lines) if line.startswith("Data:")) + 1 :]).T

    def model(x, *b):
        return NIST[name](b, *x)

    for start in starts:
        fit = th.curve_fit(model, np.array(x), np.log(y) if name == "Nelson" else y, start)
        assert_allclose(fit.x, certified, rtol=1e-5)
        # Lanczos1's data are exact, so that its residual variance is the round-off of the fit.
        assert_allclose(fit.standard_errors, deviations, rtol=1e-2 if name == "Lanczos1" else 1e-4)


def spoiled_gradient_echo(x, s0, r1):
    angle, decay = torch.deg2rad(x[0]), torch.exp(-x[1] * r1)
    return s0 * angle.sin() * (1 - decay) / (1 - decay * angle.cos())


@pytest.mark.parametrize(("name", "per_second"), [("brain", 1), ("quiba", 1000)])
def test_mri_voxels(data, name, per_second):
    rows = list(csv.DictReader(data(f"curves/t1_{name}_data.csv").read_text().splitlines()))
    angle, tr, signal, r1 = (np.array([row[key].split() for row in rows], float) for key in ("FA", "TR", "s", "R1"))
    fit = th.curve_fit(spoiled_gradient_echo, (angle, tr), signal, [signal.max(1), 1.0])
    assert fit.success.all() and np.isfinite(fit.standard_errors).all()
    assert_allclose(fit.x[:, 1], per_second * r1[:, 0], rtol=0.05, atol=0.05)  # OSIPI's tolerance.


def test_zhangs_calibration(data):
    corners = np.pad(np.loadtxt(data("calibration/Model.txt")).reshape(-1, 2), ((0, 0), (0, 1)))
    pixels = np.stack([np.loadtxt(data(f"calibration/data{i}.txt")).reshape(-1, 2) for i in range(1, 6)])

    def reprojection(x, corners, pixels):
        (alpha, gamma, beta, u0, v0), (k1, k2), poses = x["camera"], x["distortion"], x["poses"].tensor
        seen = corners @ poses[..., :3].mT + poses[:, None, :, 3]
        point = seen[..., :2] / seen[..., 2:]
        radius = point.square().sum(-1, keepdim=True)
        u, v = (point * (1 + k1 * radius + k2 * radius**2)).unbind(-1)
        return torch.stack([alpha * u + gamma * v + u0, beta * v + v0], -1) - pixels

    poses = th.SE3.exp_map(torch.tensor([[-3.5, 3.5, 13, 0, 0, 0]] * 5, dtype=torch.float64))
    start = {"camera": [800, 0, 800, 320, 240], "distortion": [0, 0], "poses": poses}
    fit = th.least_squares(reprojection, start, (corners, pixels))
    assert_allclose(fit.x["camera"], [832.5, 0.204494, 832.53, 303.959, 206.585], rtol=0, atol=5e-3)
    assert_allclose(fit.x["distortion"], [-0.228601, 0.190353], rtol=0, atol=1e-5)
    published = np.array(data("calibration/calibration-result-zhang-withdistortion.txt").read_text().split(), float)
    assert_allclose(fit.x["poses"].tensor[..., 3], published[7:].reshape(5, 4, 3)[:, 3], rtol=0, atol=1e-3)
