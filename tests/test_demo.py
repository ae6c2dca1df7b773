import runpy
from pathlib import Path

import pytest

pytest.importorskip("matplotlib")

main = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "demo.py"))["main"]


@pytest.mark.filterwarnings("error")
def test_training_lowers_the_held_out_error_and_saves_a_picture(tmp_path, capsys):
    picture = tmp_path / "new" / "demo.png"
    before, after = main(["--steps", "30", "--output", str(picture)])
    assert after < before / 4
    assert picture.read_bytes().startswith(b"\x89PNG")
    # Ignoring every closure would also lower the error, but could not beat dead reckoning.
    baseline = capsys.readouterr().out.split("with no closures")[1].split()[0]
    assert after < float(baseline) / 2


def test_no_steps_is_refused(capsys):
    with pytest.raises(SystemExit):
        main(["--steps", "0"])
    assert "--steps must be 1 or more" in capsys.readouterr().err
