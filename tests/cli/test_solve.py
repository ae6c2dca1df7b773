import dataclasses
import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

import solver as th
from solver.cli import main
from tests.io.samples import SAMPLES, colmap_texts, cost, graph_text, save, solve


@pytest.fixture
def run(capsys):
    """Runs `solver solve`, and gives the status, the output and the errors."""
    return lambda *arguments: (main(["solve", *map(str, arguments)]), *capsys.readouterr())


@pytest.mark.parametrize("name", SAMPLES)
def test_json_and_output_agree(tmp_path, run, name):
    path = save(tmp_path, SAMPLES[name])
    status, out, err = run(path, "--json", "-o", tmp_path / "out", "--iterations", 10, "--tolerance", 0)
    result = json.loads(out)
    assert status == 0 and list(result)[:5] == ["initial_cost", "final_cost", "iterations", "status", "solve_seconds"]
    assert (result["iterations"], result["status"], err.count("\n")) == (10, "MAX_ITERATIONS", 11)
    assert result["initial_cost"] == pytest.approx(cost(th.io.read(path)))
    assert result["initial_cost"] > result["final_cost"] == pytest.approx(cost(th.io.read(tmp_path / "out")))


@pytest.mark.parametrize("options", ["--optimizer gn", "--optimizer dogleg", "--dtype float32", "--init chordal"])
def test_every_way_reaches_the_optimum(data, run, options):
    out = run(data("posegraph/smallGrid3D.g2o"), "--json", *options.split())[1]
    assert json.loads(out)["final_cost"] == pytest.approx(517.92533, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "options", "start", "first", "last"),
    [
        ("MIT.g2o", "", "chordal", 3.5487e9, 20.603474),
        ("MIT.g2o", "--init file", "file", 3.5487e9, 385.11949),
        ("MIT.g2o", "--iterations 0", "file", 3.5487e9, 3.5487e9),
        ("torus3D.g2o", "", "chordal", 2400615.17, 12117.637),
        ("victoria_park.txt", "--noise covariance", "chordal", 66509017.8, 3092.0611),
    ],
)
def test_the_default_start_unfolds_public_graphs(data, run, name, options, start, first, last):
    result = json.loads(run(data(f"posegraph/{name}"), "--json", "-q", *options.split())[1])
    assert [result["initial_cost"], result["final_cost"]] == pytest.approx([first, last], rel=2e-5)
    assert result["init"] == start


def test_the_default_start_unfolds_a_graph_under_hubers_loss(data, run):
    """No edge of the plain optimum is beyond the loss's scale, so that is this optimum too."""
    result = json.loads(run(data("posegraph/MIT.g2o"), "--json", "-q", "--loss", "huber")[1])
    assert result["final_cost"] == pytest.approx(20.603474, rel=2e-5)


def test_a_solved_or_robust_start_is_kept(tmp_path, run):
    path = save(tmp_path, graph_text(3, landmarks=True))
    assert "start      file" in run(path, "--loss", "cauchy")[1]
    run(path, "-o", path)
    assert "start      file" in run(path)[1]


def test_undamped_bundle_adjustment_is_anchored(tmp_path, run):
    path = save(tmp_path, colmap_texts())
    out = run(path, "--json", "--optimizer", "gauss-newton", "--hold", "intrinsics")[1]
    assert json.loads(out)["final_cost"] == pytest.approx(solve(th.io.read(path), hold="intrinsics")[1])


def test_summary_quiet_and_warnings(tmp_path, run):
    path = save(tmp_path, graph_text(2))
    assert run(path, "--quiet") == (0, "", "")
    assert "6 poses, 7 edges" in (out := run(path)[1]) and "CONVERGED" in out
    err = run(save(tmp_path, graph_text(2) + "ODD 1\n"), "-q", "--skip-unknown")[2]
    assert err.startswith("solver: warning: ") and "'ODD'" in err and err.count("\n") == 1


@pytest.mark.parametrize("installed", [True, False])
def test_a_terminal_gets_a_bar(tmp_path, run, monkeypatch, installed):
    pytest.importorskip("tqdm") if installed else monkeypatch.setitem(sys.modules, "tqdm", None)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    err = run(save(tmp_path, graph_text(2)))[2]
    assert ("\r" in err and "of at most 200" in err) if installed else err.startswith("iteration   0")


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (None, "", "sample: No such file"),
        ("VERTEX_SE2 0 0 0 0\nEDGE_SE2 0 1\n", "", "sample, line 2: EDGE_SE2 needs 11"),
        ("VERTEX_SE2 0 0 0 0\n", "", "sample: The graph has no edges"),
        (SAMPLES["bal"], "--max-bytes 100", "limit of 100 bytes"),
        (SAMPLES["bal"], "--init chordal", "for pose graphs"),
        (SAMPLES["bal"], "-o out.g2o", "written as bal"),
        (SAMPLES["bal"], "-o absent/out", "absent/out: No such file"),
        (SAMPLES["bal"], "--device abacus", "'abacus' cannot be used"),
        (SAMPLES["g2o-2d"], "--hold intrinsics", "use FIX"),
    ],
    ids=range(9),
)
def test_faults_get_one_line_before_any_solving(tmp_path, run, monkeypatch, text, options, cause):
    monkeypatch.chdir(tmp_path)
    status, out, err = run("sample" if text is None else save(tmp_path, text), "--json", *options.split())
    assert (status, out, err.count("\n")) == (1, "", 1) and cause in err


@pytest.mark.parametrize("options", ["--iterations -1", "--tolerance nan", "--loss-scale 2", "--format g2o"])
def test_bad_options(run, capsys, options):
    with pytest.raises(SystemExit, match="2"):
        run("any", *options.split())
    assert options.split()[0] in capsys.readouterr().err.splitlines()[-1]


def test_a_failed_solve_harms_no_file(tmp_path, run):
    path = save(tmp_path, text := "VERTEX_SE2 0 0 0 0\nVERTEX_SE2 1 1e200 0 0\nEDGE_SE2 0 1 0 0 0 1 0 0 1 0 1\n")
    status, out, err = run(path, "-o", path, "--json", "-q", "--init", "file")
    assert (status, json.loads(out)["status"], json.loads(out)["final_cost"]) == (1, "FAIL", None)
    assert "nothing was written" in err and err.count("\n") == 1 and path.read_text() == text


def test_a_terminated_run_harms_no_file(tmp_path):
    path = save(tmp_path, text := graph_text(2))
    command = ["-m", "solver", "solve", path, "-o", path, "--tolerance", "0", "--iterations", "100000000"]
    with subprocess.Popen([sys.executable, *command], stderr=subprocess.PIPE, text=True) as process:
        process.stderr.readline()
        process.send_signal(signal.SIGTERM)
        assert process.stderr.read().endswith("solver: interrupted\n") and process.wait() == 130
    assert path.read_text() == text and os.listdir(tmp_path) == ["sample"]


def test_gnc_rejects_false_loop_closures(tmp_path, data, run):
    graph, rng, count = th.io.read(data("posegraph/manhattanOlson3500.g2o")), np.random.default_rng(0), 560
    pairs = rng.integers(0, 3500, (2 * count, 2))
    false = {
        "edges": pairs[np.abs(pairs[:, 0] - pairs[:, 1]) > 1][:count],
        "measurements": rng.uniform(-1, 1, (count, 3)) * [5, 5, np.pi],
        "information": graph.information[:count],
    }
    spoilt = {name: np.concatenate([getattr(graph, name), more]) for name, more in false.items()}
    th.io.write(tmp_path / "in", dataclasses.replace(graph, **spoilt))
    out = run(tmp_path / "in", "--loss", "gnc", "--json", "-o", tmp_path / "out", "--iterations", 20)[1]
    rejected, clean = json.loads(out)["rejected_edges"], solve(graph)[0].poses[:, :2]
    assert min(rejected) >= len(graph.edges) and len(rejected) >= 0.99 * count
    assert (
        np.linalg.norm(th.io.read(tmp_path / "out").poses[:, :2] - clean, axis=1).max() < 0.05 * np.ptp(clean, 0).max()
    )


def test_gnc_names_a_false_observation(tmp_path, run):
    scene = th.io.read(save(tmp_path, colmap_texts(["PINHOLE", "RADIAL"], noise=0.1)))
    scene.keypoints[scene.observed_keypoints[17]] += 80
    th.io.write(tmp_path / "in", scene)
    out = run(tmp_path / "in", "--loss", "gnc", "--hold", "intrinsics", "--json")[1]
    assert json.loads(out)["rejected_observations"] == [17]


@pytest.mark.parametrize("name", ["g2o-2d", "colmap"])
def test_plot(tmp_path, run, name):
    pytest.importorskip("matplotlib")
    path = save(tmp_path, SAMPLES[name]).rename(tmp_path / r"$\notatex$")
    assert run(path, "--plot", tmp_path / "out.png", "--iterations", 3)[0] == 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "must end in" in run(path, "--plot", tmp_path / "out.doc")[2]
    assert "overwrite" in run(path, "--plot", tmp_path / "same.png", "-o", tmp_path / "same.png")[2]


def test_info(capsys):
    assert main(["info"]) == 0 and th.__version__ in capsys.readouterr().out


def test_skipped_records_are_not_erased_from_the_input(tmp_path, run):
    content = graph_text(2) + "EDGE_SE2_SEGMENT2D 0 9 0 0 1 1\n"
    path = save(tmp_path, content)
    status, _, err = run(path, "--skip-unknown", "-o", path)
    assert status == 1 and "write a copy" in err and path.read_text() == content
