"""Each application, trained briefly, does better on data that it has not seen."""

import pytest

from examples import bundle_adjustment, dense_slam, homography, motion_planning, state_estimation, tactile_pushing

STEPS = {
    bundle_adjustment: 20,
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
