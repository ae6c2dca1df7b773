import dataclasses
import os
import pathlib

import numpy as np
import pytest
import torch

import solver as th
from tests.io.samples import SAMPLES, assert_same, colmap_texts, cost, graph_text, load, solve


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


@pytest.mark.parametrize("compression", [None, "gzip", "bzip2"])
@pytest.mark.parametrize("name", SAMPLES)
def test_writing_loses_nothing(tmp_path, name, compression):
    data = load(tmp_path, SAMPLES[name])
    th.io.write(tmp_path / "out", data, compression=compression)
    assert_same(data, th.io.read(tmp_path / "out"))


def test_oddities_survive(tmp_path):
    big = 2**62 + 1
    edge = f"EDGE_SE3:QUAT {big} -3 1e-300 -0.0 0.1 0 0 0.6 -0.9 " + " ".join(["-1.5"] * 21) + "\n"
    graph = load(tmp_path, edge * 2 + f"VERTEX_SE3:QUAT -3 0 0 0 0 0 0 1.01\nFIX {big}\nEQUIV -3 {big}\n")
    assert graph.ids.tolist() == [-3, big] and graph.measurements[0, -1] == -0.9
    cost(graph)
    assert (graph.information == -1.5).all()
    th.io.write(tmp_path / "out.g2o.bz2", graph)
    assert (tmp_path / "out.g2o.bz2").read_bytes().startswith(b"BZh")
    assert_same(graph, th.io.read(tmp_path / "out.g2o.bz2"))


@pytest.mark.parametrize(
    ("name", "to"), [("g2o-2d", "toro"), ("g2o-3d", "toro"), ("toro-2d", "g2o"), ("toro-3d", "g2o")]
)
def test_conversion_keeps_the_cost(tmp_path, name, to):
    graph = load(tmp_path, SAMPLES[name])
    th.io.write(tmp_path / f"out.{to}", graph)
    converted = th.io.read(tmp_path / f"out.{to}")
    assert converted.format == to and cost(converted) == pytest.approx(cost(graph), rel=1e-10)


def test_euler_angles_at_gimbal_lock(tmp_path):
    turn = f"0 0 0 0.3 {np.pi / 2} -1.1"
    graph = load(tmp_path, f"VERTEX3 0 0 0 0 0 0 0\nVERTEX3 1 {turn}\nEDGE3 0 1 {turn}\n")
    assert cost(graph.with_solution(graph.objective())) < 1e-25


def test_binary_colmap_keeps_everything_and_replaces_the_older_model(tmp_path):
    model = load(tmp_path, SAMPLES["colmap"] | {"frames.txt": "stale", "project.ini": "mine"})
    model.image_names[0] = "a folder/ünï.png #1.jpg"
    with pytest.raises(ValueError, match="colmap-binary"):
        th.io.write(tmp_path / "sample", model)
    th.io.write(tmp_path / "sample", model, format="colmap-binary")
    assert sorted(os.listdir(tmp_path / "sample")) == ["cameras.bin", "images.bin", "points3D.bin", "project.ini"]
    assert_same(model, th.io.read(tmp_path / "sample"), ignore=["format"])


@pytest.mark.parametrize(
    "name",
    [
        "two words.jpg",
        "0001",
        "site #3.jpg",
        "St.Paul #3.jpg",
        "scan.v2 #3/a.png",
        "#3.jpg",
        "12 # 3.jpg",
        "2021 05 #3.jpg",
        "2021 05 12 #3.jpg",
        "a b c",
        "ünï\xa0code.png",
    ],
)
def test_image_names_in_text(tmp_path, name):
    model = load(tmp_path, colmap_texts())
    model.image_names[1:3] = name, name + "x"
    th.io.write(tmp_path / "out", model)
    assert_same(model, th.io.read(tmp_path / "out"))


@pytest.mark.parametrize(
    ("name", "step", "calls"),
    [("bal", "fsync", 0), ("bal", "replace", 0), ("colmap", "fsync", 2), *(("colmap", "replace", k) for k in range(6))],
)
def test_an_interrupted_write_changes_nothing(tmp_path, monkeypatch, name, step, calls):
    data = load(tmp_path, SAMPLES[name])
    before, real, count = contents(tmp_path), getattr(os, step), iter(range(99))

    def interrupted(*args):
        if next(count) == calls:
            raise KeyboardInterrupt
        return real(*args)

    monkeypatch.setattr(os, step, interrupted)
    with pytest.raises(KeyboardInterrupt):
        th.io.write(tmp_path / "sample", dataclasses.replace(data, points=data.points + 1))
    assert contents(tmp_path) == before


def test_links_and_permissions_are_kept(tmp_path):
    graph = load(tmp_path, SAMPLES["g2o-2d"])
    (tmp_path / "real").touch(mode=0o600)
    (tmp_path / "link").symlink_to("real")
    th.io.write(tmp_path / "link", graph)
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    assert_same(graph, th.io.read(tmp_path / "real"))


def test_what_cannot_be_written(tmp_path):
    graph = load(tmp_path, SAMPLES["g2o-2d"])
    with pytest.raises(ValueError, match="g2o or toro"):
        th.io.write(tmp_path / "out.bal", graph)
    with pytest.raises(ValueError, match=r"use \.gz or \.bz2"):
        th.io.write(tmp_path / "out.g2o.xz", graph)
    with pytest.raises(FileNotFoundError):
        th.io.write(tmp_path / "absent" / "out", graph)
    with pytest.raises(IsADirectoryError):
        th.io.write(tmp_path, graph)
    graph.poses[0, 0] = np.nan
    with pytest.raises(ValueError, match="poses"):
        th.io.write(tmp_path / "out", graph)
    assert os.listdir(tmp_path) == ["sample"]


@pytest.mark.parametrize("dim", [2, 3])
def test_gtsam_opens_our_g2o(tmp_path, dim):
    gtsam = pytest.importorskip("gtsam")
    solution, final = solve(load(tmp_path, graph_text(dim)))
    th.io.write(tmp_path / "out.g2o", solution)
    factors, values = gtsam.readG2o(str(tmp_path / "out.g2o"), dim == 3)
    assert factors.error(values) == pytest.approx(final, rel=1e-6)


@pytest.mark.parametrize("dim", [2, 3])
def test_gtsam_opens_our_toro(tmp_path, dim):
    gtsam = pytest.importorskip("gtsam")
    graph, path = load(tmp_path, graph_text(dim)), str(tmp_path / "out.toro")
    graph.information[:] = 4 * np.eye(3 * dim - 3)  # GTSAM takes only diagonal matrices here, with rotation first.
    th.io.write(path, graph)
    planar = (None, 0, False, True, gtsam.NoiseFormat.NoiseFormatTORO)  # By default it takes Ω for a covariance.
    factors, values = gtsam.load2D(path, *planar) if dim == 2 else gtsam.load3D(path)
    assert factors.error(values) == pytest.approx(cost(graph), rel=1e-6)


@pytest.mark.parametrize("format", ["colmap-text", "colmap-binary"])
def test_pycolmap_opens_ours_and_we_open_its(tmp_path, format):
    pycolmap = pytest.importorskip("pycolmap")
    model, _ = solve(load(tmp_path, SAMPLES["colmap"]), 3)
    th.io.write(tmp_path / "out", model, format=format)
    theirs = pycolmap.Reconstruction(tmp_path / "out")
    theirs.update_point_3d_errors()
    np.testing.assert_allclose([theirs.points3D[i].error for i in model.point_ids.tolist()], model.errors, rtol=1e-9)
    (theirs.write_text if format == "colmap-text" else theirs.write_binary)(tmp_path / "out")
    again = th.io.read(tmp_path / "out")
    assert sorted(again.image_names) == sorted(model.image_names) and cost(again) == pytest.approx(cost(model))


@pytest.mark.parametrize("name", SAMPLES)
def test_fields_of_unequal_length_are_not_cut_to_fit(tmp_path, name):
    data = load(tmp_path, SAMPLES[name])
    for field in ("poses", "edges", "information", "sighting_offsets", "pixels", "points", "image_names"):
        if len(getattr(data, field, ())):
            with pytest.raises(ValueError, match="Nothing was written"):
                th.io.write(tmp_path / "out", dataclasses.replace(data, **{field: getattr(data, field)[:-1]}))
    assert not (tmp_path / "out").exists()


def test_a_tensor_does_not_slip_past_the_checks(tmp_path):
    graph = load(tmp_path, graph_text(2))
    graph.measurements = torch.full(graph.measurements.shape, torch.nan)
    with pytest.raises(TypeError, match="measurements is a Tensor"):
        th.io.write(tmp_path / "out", graph)


def test_a_folders_name_does_not_become_a_file(tmp_path):
    with pytest.raises(IsADirectoryError):
        th.io.write(f"{tmp_path}{os.sep}results{os.sep}", load(tmp_path, graph_text(2)))


def test_naming_a_colmap_file_chooses_its_form(tmp_path):
    model = load(tmp_path, colmap_texts())
    moved = dataclasses.replace(model, points=model.points + 1, format="colmap-binary")
    th.io.write(tmp_path / "both", model)
    th.io.write(tmp_path / "binary", moved)
    for path in list((tmp_path / "binary").iterdir()):
        path.rename(tmp_path / "both" / path.name)
    for name, expected in (("points3D.txt", model), ("points3D.bin", moved), ("", moved)):
        assert_same(th.io.read(tmp_path / "both" / name), expected)


def changed(array, value, dtype=float):
    array = array.astype(dtype)
    array.flat[0] = value
    return array


@pytest.mark.parametrize(
    ("name", "field", "edit", "words"),
    [
        ("g2o-2d", "ids", lambda x: changed(x, x[1], int), "ids holds .* twice"),
        ("g2o-2d", "ids", lambda x: x + 0.5, "not a valid id"),
        ("g2o-2d", "fixed", lambda x: np.array([999]), "999.* id of no pose"),
        ("g2o-2d", "fixed", lambda x: np.array([True]), "not a valid id"),
        ("g2o-2d", "edges", lambda x: x + 100, "a row of the 6 poses"),
        ("g2o-2d", "poses", lambda x: np.ones((len(x), 4)), "poses has shape"),
        ("g2o-2d", "information", lambda x: np.ones((len(x), 6, 6)), "information has shape"),
        ("g2o-3d", "measurements", lambda x: x[:, :3], "measurements has shape"),
        ("bal", "cameras", lambda x: x[:, :7], "cameras has shape"),
        ("colmap", "camera_models", lambda x: ["FOV", *x[1:]], "the 5 finite numbers of 'FOV'"),
        ("colmap", "camera_sizes", lambda x: x / 7, "not a whole number of pixels"),
        ("colmap", "colors", lambda x: changed(x, 0.7), "colors holds 0.7"),
        ("colmap", "colors", lambda x: changed(x, 256), "colors holds 256"),
        ("colmap", "observations", lambda x: x + np.array([0, 1]), "observations holds"),
        ("colmap", "observed_keypoints", lambda x: x[::-1], "another image"),
        ("colmap", "keypoints", lambda x: x[:-1], "keypoint_starts"),
    ],
)
def test_an_edit_that_would_spoil_the_file_is_refused(tmp_path, name, field, edit, words):
    data = load(tmp_path, SAMPLES[name])
    with pytest.raises(ValueError, match=f"Nothing was written.*{words}"):
        th.io.write(tmp_path / "out", dataclasses.replace(data, **{field: edit(getattr(data, field))}))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", SAMPLES)
def test_whole_numbers_may_be_floats(tmp_path, name):
    data = load(tmp_path, SAMPLES[name])
    floats = {field: x.astype(float) for field, x in vars(data).items() if isinstance(x, np.ndarray)}
    th.io.write(tmp_path / "out", dataclasses.replace(data, **floats))
    assert_same(data, th.io.read(tmp_path / "out"))


def test_information_in_one_triangle_draws_a_warning(tmp_path):
    graph = load(tmp_path, graph_text(2))
    graph.information = np.triu(graph.information)
    with pytest.warns(th.io.DataWarning, match=r"edges\[0\] is not symmetric, so its lower"):
        graph.objective()
    with pytest.warns(th.io.DataWarning, match="not symmetric, so its upper"):
        th.io.write(tmp_path / "out", graph)


@pytest.mark.parametrize("name", ["g2o-2d", "colmap"])
def test_a_name_that_promises_another_format_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=r"would not be the \.ply file"):
        th.io.write(tmp_path / "out.ply", load(tmp_path, SAMPLES[name]))


def test_the_standard_output_keeps_what_it_has_and_gets(tmp_path, capfd):
    graph = load(tmp_path, graph_text(2))
    th.io.write(tmp_path / "out", graph)
    print("before")
    th.io.write("/dev/stdout", graph)
    print("after")
    assert capfd.readouterr().out == f"before\n{(tmp_path / 'out').read_text()}after\n"


def test_an_empty_name_is_not_the_working_folder(tmp_path, monkeypatch):
    model = load(tmp_path, SAMPLES["colmap"])
    (work := tmp_path / "work").mkdir()
    (work / "images.bin").write_text("another model's")
    monkeypatch.chdir(work)
    with pytest.raises(FileNotFoundError, match="name to write to is empty"):
        th.io.write("", model)
    assert [path.name for path in work.iterdir()] == ["images.bin"]


@pytest.mark.parametrize(("name", "field"), [("g2o-3d", "poses"), ("g2o-3d", "measurements"), ("colmap", "poses")])
def test_a_zero_quaternion_is_not_written(tmp_path, name, field):
    data = load(tmp_path, SAMPLES[name])
    getattr(data, field)[1, 3:] = 0
    with pytest.raises(ValueError, match=f"{field} holds a quaternion that is zero"):
        th.io.write(tmp_path / "out", data)


def test_image_names_may_be_paths(tmp_path):
    model = load(tmp_path, SAMPLES["colmap"])
    names, model.image_names = model.image_names, [pathlib.PurePosixPath(name) for name in model.image_names]
    th.io.write(tmp_path / "out", model)
    assert th.io.read(tmp_path / "out").image_names == names
