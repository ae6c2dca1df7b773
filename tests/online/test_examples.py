"""The examples of online estimation, briefly."""

import numpy as np
import pytest
import torch

import solver as th
from examples import range_calibration, visual_inertial

pytestmark = pytest.mark.slow


def test_odometry_follows_a_generated_flight(tmp_path):
    pytest.importorskip("matplotlib")
    picture, trajectory = tmp_path / "flight.png", tmp_path / "flight.txt"
    assert visual_inertial.main(["--seconds", "3", "--plot", str(picture), "--output", str(trajectory)]) < 0.1
    assert picture.stat().st_size
    assert len(th.io.read_trajectory(trajectory)[0]) == 16


def test_odometry_is_as_near_to_the_real_flight_as_gtsams(data):
    pytest.importorskip("gtsam")
    from benchmarks.jobs.online import gtsam_odometry

    flight = visual_inertial.read_flight(data("vio"))
    flight = flight._replace(images=flight.images[:161], truth=flight.truth[:161])
    runs = visual_inertial.odometry(flight), gtsam_odometry(visual_inertial, flight)
    ours, theirs = (visual_inertial.position_error(flight, torch.stack(list(run))) for run in runs)
    assert ours < 1.2 * theirs


def test_the_written_flight_has_the_ground_truths_times(data, tmp_path):
    visual_inertial.main([str(data("vio")), "--plot", "", "--output", str(tmp_path / "flight.txt")])
    truth = np.loadtxt(data("vio") / "V1_01_easy_groundtruth.csv", delimiter=",")[:, :1] / 1e9
    assert np.abs(truth - np.loadtxt(tmp_path / "flight.txt")[:, 0]).min(0).max() < 1e-3


def test_learning_finds_the_scale_of_the_real_ranges(data):
    scale, before, after = range_calibration.main([str(data("range/Plaza2_.mat")), "--steps", "14"])
    assert scale == pytest.approx(1.0696, abs=0.01)
    assert after < before / 4
