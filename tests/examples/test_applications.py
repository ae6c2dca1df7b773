"""Each application, trained briefly, does better on data that it has not seen."""

import math

import pytest

from examples import (
    bundle_adjustment,
    cart_pole,
    dense_slam,
    direct_alignment,
    homography,
    motion_planning,
    state_estimation,
    tactile_pushing,
)

pytestmark = pytest.mark.slow

STEPS = {
    bundle_adjustment: 20,
    cart_pole: 20,
    dense_slam: 60,
    homography: 20,
    motion_planning: 100,
    state_estimation: 60,
    tactile_pushing: 20,
}


@pytest.mark.parametrize("example", STEPS, ids=lambda example: example.__name__)
def test_training_lowers_the_held_out_error(example, capsys):
    before, after = example.main(["--steps", str(STEPS[example])])
    assert 0 < after < 0.7 * before
    assert "Held-out" in capsys.readouterr().out


def test_direct_alignment_recovers_the_baseline_to_a_percent(data):
    x, y, z = direct_alignment.main([str(data("images"))])
    assert math.dist((x, y, z), (193.001, 0, 0)) < 1.93
