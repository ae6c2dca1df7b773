"""The harness's arithmetic, checks and page, from given numbers. Nothing here is timed."""

import json
import math
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import __main__ as command
from benchmarks import backward_modes, harness, peers
from benchmarks.harness import Failed, Mismatch, Setup, Skipped
from benchmarks.jobs import ceres_cost
from benchmarks.report import Target, number

PAGE = "Before.\n<!-- begin workloads 0 -->\nold\n<!-- end workloads 0 -->\nAfter.\n"


def cells(table):
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in table.markdown().splitlines()[4:]]


def smoother(value=0.5, slope=4):
    return {
        "`smoother`": {
            "theseus": {"build": 1.0, "first": 5.0, "best": 4.0, "value": 0.5, "peak_mb": 2000, "gradient": [3, 4]},
            "solver": {
                "build": 0.25,
                "first": 0.5,
                "best": 0.1,
                "value": value,
                "peak_mb": 600,
                "gradient": [3, slope],
            },
        }
    }


def ceres(initial=100.0, final=7.0):
    return {
        "sphere2500": {
            "ceres": [{"seconds": s, "iterations": 10, "initial": 100.0, "final": 7.0} for s in (3.0, 1.0)],
            "solver": [{"solve_seconds": s, "iterations": 5} for s in (0.25, 0.5)],
            "ours_by_ceres_residual": {"initial": initial, "final": final},
        }
    }


def store(folder, results):
    (folder / "workloads.json").write_text(json.dumps({"provenance": "On an abacus.", "results": results}))
    (folder / "page.md").write_text(PAGE)
    return folder / "page.md"


def test_rows_show_the_ratio_the_target_and_the_verdict():
    speed, cold, memory = map(cells, command.SECTIONS["workloads"].tables(smoother()))
    assert speed == [["`smoother`", "0.5", "4 s", "100 ms", "40×", "≥ 30×", "met"]]
    assert cold == [["`smoother`", "6 s", "750 ms", "8×", "≥ 1×", "met"]]
    assert memory == [["`smoother`", "2,000 MB", "600 MB", "0.3×", "≤ 0.25×", "**missed**"]]


def test_ceres_is_compared_by_the_best_time_for_each_iteration():
    (table,) = command.SECTIONS["ceres"].tables(ceres(final=6.0))
    assert cells(table) == [["sphere2500", "7", "6", "100 ms", "50 ms", "2×", "≥ 2.5×", "**missed**"]]


@pytest.mark.parametrize(
    ("section", "results"),
    [
        ("workloads", smoother(0.50001)),
        ("workloads", smoother(math.nan)),
        ("workloads", smoother(slope=4.001)),
        ("workloads", smoother(slope=math.nan)),
        ("ceres", ceres(initial=100.01)),
        ("ceres", ceres(final=7.01)),
        ("ceres", ceres(final=math.nan)),
        ("gtsam", {"g": {s: [{"final_cost": c, "solve_seconds": 1}] for s, c in (("solver", 1.01), ("gtsam", 1))}}),
        ("cholmod", {"g": {"solver": {"check": 1.0}, "cholmod": {"check": 1.001}}}),
        ("wide", {"compared": {"image": {"solver": {"cost": 1.0}, "theseus": {"cost": 1.001}}}}),
    ],
)
def test_different_costs_are_refused(section, results):
    with pytest.raises(Mismatch):
        command.SECTIONS[section].tables(results)


@pytest.mark.parametrize("at_most", [False, True])
def test_a_bound_is_met_by_itself_and_never_by_nan(at_most):
    assert not Target(2, 2, at_most).missed
    assert Target(math.nan, 2, at_most).missed


def test_gradient_errors_are_relative_to_the_differences():
    run = {"loss": 1.0, "forward": 2.0, "backward": 0.5, "mb": 7}
    results = {
        "iterations": [3],
        "differences": {"runs": [{"loss": 1.0, "gradient": [3, 4]}]},
        "modes": {"unroll": [run | {"gradient": [3, 4.5]}], "first_order": [run | {"gradient": [0, 4]}]},
        "training": {"forward": 10, "backward": 3, "preparing": 2},
    }
    modes, training = map(cells, backward_modes.tables(results))
    assert [row[-1] for row in modes] == ["1.0e-01", "6.0e-01"]
    assert [row[-3:] for row in training] == [["0.3×", "≤ 0.5×", "met"], ["0.625×", "≤ 0.5×", "**missed**"]]


def test_rendering_keeps_the_prose_and_can_be_repeated(tmp_path, capsys):
    page = store(tmp_path, smoother())
    assert command.render(tmp_path, page) == []
    text = page.read_text(encoding="utf-8")
    assert text.startswith("Before.\n") and text.endswith("40× |\n\n<!-- end workloads 0 -->\nAfter.\n")
    assert "\nold\n" not in text and "Target" not in text and "Cold start" not in text
    assert all(part in (tmp_path / "report.md").read_text("utf-8") for part in ("≥ 30×", "Cold start", "On an abacus."))
    assert "MISSED Peak memory of the process, `smoother`: 0.3× against ≤ 0.25×" in capsys.readouterr().out
    command.render(tmp_path, page)
    assert page.read_text(encoding="utf-8") == text


def test_a_mismatch_never_reaches_the_page(tmp_path):
    page = store(tmp_path, smoother(0.6))
    assert command.render(tmp_path, page) == ["workloads"]
    assert page.read_text() == PAGE


def test_each_place_on_the_page_names_a_section():
    names = re.findall(r"<!-- begin (\S+) \d+ -->", page := command.PAGE.read_text(encoding="utf-8"))
    assert len(names) == page.count("<!-- begin") and set(names) <= command.SECTIONS.keys()


@settings(derandomize=True)
@given(st.floats(1e-6, 1e9))
def test_numbers_keep_three_digits(value):
    assert float(number(value).replace(",", "")) == pytest.approx(value, rel=5.1e-3)


def test_the_ceres_residual_on_one_edge(tmp_path):
    """Seen from the first pose, which is turned by 90°, the second is at (2, 0, 0) and turned by 60° more."""

    def turned(degrees):
        return f"0 0 {math.sin(math.radians(degrees / 2))} {math.cos(math.radians(degrees / 2))}"

    information = "4 0 0 0 0 1  1 0 0 0 0  1 0 0 0  1 0 0  1 0  9"
    file = tmp_path / "edge.g2o"
    file.write_text(
        f"VERTEX_SE3:QUAT 0 1 0 0 {turned(90)}\nVERTEX_SE3:QUAT 1 1 2 0 {turned(150)}\n"
        f"EDGE_SE3:QUAT 0 1 1 0 0 {turned(0)} {information}\n"
    )
    # The residual is (1, 0, 0, 0, 0, 2·sin 30°).
    assert ceres_cost.costs(str(file), str(file))["final"] == pytest.approx((4 + 2 * 1 + 9) / 2)


def test_a_peer_that_cannot_be_built_is_skipped_with_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(Skipped, match="Ceres needs micromamba"):
        peers.ceres(Setup(ceres_driver=tmp_path / "driver"))


def test_a_crash_is_reported_with_its_message():
    with pytest.raises(Failed, match="status 1:\nno luck"):
        harness.run([sys.executable, "-c", "raise SystemExit('no luck')"])


def test_the_measuring_process_stays_small():
    """A child's peak memory starts from its parent's."""
    code = "import sys, benchmarks.__main__; print(sorted({'torch', 'numpy', 'matplotlib'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=harness.ROOT, text=True).strip() == "[]"
