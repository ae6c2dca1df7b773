import bz2
import gzip
import pickle
import re
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import solver as th
from solver.io import _scan, _source, _text
from tests.io.samples import SAMPLES, assert_same, colmap_texts, load, save

HABITS = {
    "crlf": lambda t: t.replace("\n", "\r\n").encode(),
    "cr": lambda t: t.replace("\n", "\r").encode(),
    "byte-order mark": lambda t: t.encode("utf-8-sig"),
    "utf-16": lambda t: t.encode("utf-16"),
    "tabs": lambda t: t.replace(" ", "\t").encode(),
    "spaces": lambda t: ("  " + t.replace(" ", "   ").replace("\n", " \t\n ")).encode(),
    "blank lines": lambda t: ("\n" + t.replace("\n", "\n \n\n")).encode(),
    "no blank lines": lambda t: t.replace("\n\n", "\n").encode(),
    "comments": lambda t: ("# café 1,5\n" + t.replace("\n", " # NaN\n#EDGE_SE2\n")).encode("latin-1"),
    "lower case": lambda t: t.lower().encode(),
    "no final newline": lambda t: t.rstrip().encode(),
    "ids as reals": lambda t: re.sub(r"(?<!\S)(\d+)(?!\S)", r"+\1.0e+00", t).encode(),
    "gzip": lambda t: gzip.compress(t.encode()),
    "bzip2": lambda t: bz2.compress(t.encode()),
    "joined gzip": lambda t: gzip.compress(t[:30].encode()) + gzip.compress(t[30:].encode()),
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", SAMPLES)
def test_files_as_people_save_them(tmp_path, name, habit):
    assert_same(load(tmp_path, SAMPLES[name]), th.io.read(save(tmp_path, SAMPLES[name], HABITS[habit])))


def test_a_comment_after_keypoints_may_name_an_image(tmp_path):
    texts = SAMPLES["colmap"]
    images, count = re.subn(r"(?m)^1\.5 .*", r"\g<0> # of view.jpg", texts["images.txt"])
    assert count
    assert_same(load(tmp_path, texts), load(tmp_path, texts | {"images.txt": images}))


@pytest.mark.parametrize("name", SAMPLES)
def test_neither_block_size_nor_scanner_matters(tmp_path, monkeypatch, name):
    clean = load(tmp_path, SAMPLES[name])
    monkeypatch.setattr(_source, "_BLOCK", 37)
    monkeypatch.setattr(_text, "scan", _scan.scan_portably)
    assert_same(clean, th.io.read(save(tmp_path, SAMPLES[name], HABITS["crlf"])))


WORDS = st.one_of(
    st.floats().map(repr),
    st.from_regex(r"[-+]?[0-9]{0,22}\.?[0-9]{0,22}([eE][-+]?[0-9]{0,2})?", fullmatch=True),
    st.text("0123456789+-.eEx_, \n\t", max_size=8),
)


@settings(max_examples=200)
@given(st.lists(WORDS, max_size=20))
def test_native_scanner_reads_what_python_reads(words):
    native = pytest.importorskip("solver.io._native")
    data = " ".join(words).encode()
    (values, *places), (expected, *expected_places) = native.scan(data), _scan.scan_portably(data)
    np.testing.assert_equal(places, expected_places)
    np.testing.assert_equal(values, np.where(np.isfinite(expected), expected, np.nan))


EDGE = "EDGE_SE2 0 1 1 0 0 1 0 0 1 0 1\n"
BAL_TAIL = "0\n" * 12


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("", 1, "empty"),
        ("FIX 0\n", 1, "no vertices"),
        (EDGE + "\n# note\nEDGE_SE2 1 2 1 0 0 1 0", 4, "needs 11 numbers, but has 7"),
        (EDGE + EDGE[:-1] + " 5\n", 2, "but has 12"),
        (EDGE + "VERTEX_SE2\n", 2, "but has 0"),
        (EDGE + "VERTEX_SE2 0 NaN 0 0\n", 2, "'NaN' is not a finite"),
        (EDGE + "VERTEX_SE2 0 1e999 0 0\n", 2, "not a finite"),
        (EDGE + "VERTEX_SE2 0 1,5 0 0\n", 2, "'1,5' has a comma"),
        (EDGE + "VERTEX_SE2 0 1_0 0 0\n", 2, "not a number"),
        (EDGE + "VERTEX_SE2 0.5 1 0 0\n", 2, "whole number"),
        (EDGE + f"VERTEX_SE2 {2**63} 1 0 0\n", 2, "out of range"),
        (EDGE + "VERTEX_SE2 0 1 0 0\nVERTEX_SE2 0 2 0 0\n", 3, "id 0 has other values on line 2"),
        (EDGE + "EDGE_PRIOR 0 1\n", 2, "unknown record 'EDGE_PRIOR'"),
        (EDGE + "FIX 0 9\n", 2, "id 9"),
        (EDGE + "FIX\n", 2, "at least one id"),
        (EDGE + "VERTEX_XY 1 0 0\n", 1, "id 1 is a landmark"),
        (EDGE + "EDGE_SE2_XY 0 1 0 0 1 0 1\n", 2, "id 1 is a pose"),
        (EDGE + "VERTEX3 2 0 0 0 0 0 0\n", 2, "2D graph"),
        (EDGE + "\0\0", 2, "binary"),
        ("VERTEX_SE3:QUAT 0 0 0 0 0 0 0 0\n", 1, "quaternion"),
        ("EDGE_SE3_TRACKXYZ 0 1 4 0 0 0 1 0 0 1 0 1\n", 1, "no PARAMS_SE3OFFSET has id 4"),
        ("1 1\n", 1, "header"),
        ("1 -1 1\n", 1, "positive"),
        ("1 1 1\n1 0 0 0\n" + BAL_TAIL, 2, "camera index 1 is out of range"),
        ("1 1 1\n0 -1 0 0\n" + BAL_TAIL, 2, "point index -1 is out of range"),
        ("1 1 2\n0 0 0 0\n" + BAL_TAIL, 3, "header's 2 observations"),
        ("1 1 1\n0 0 0 0\n" + BAL_TAIL[2:], 13, "11 of the 12"),
        ("1 1 1\n0 0 0 0\n" + BAL_TAIL + "0\n", 15, "more than the header"),
        (f"{2**62} {2**62} {2**62}\n0 0 0 0\n", 2, "ends after 1 of"),
        (f"{2**62} {2**62} 1\n0 0 0 0\n" + BAL_TAIL, 14, "ends after 12 of"),
    ],
)
def test_errors_name_file_line_and_cause(tmp_path, text, line, cause):
    with pytest.raises(th.io.FormatError, match=cause) as caught:
        load(tmp_path, text)
    assert str(pickle.loads(pickle.dumps(caught.value))).startswith(f"{tmp_path / 'sample'}, line {line}: ")


@pytest.mark.parametrize(
    ("name", "old", "new", "where", "cause"),
    [
        ("cameras.txt", "SIMPLE_RADIAL", "ORTHOGRAPHIC", "cameras.txt, line 1", "camera model 'ORTHOGRAPHIC'"),
        ("cameras.txt", " 0.05", "", "cameras.txt, line 1", "needs 4 parameters"),
        ("cameras.txt", "3 S", "4 S", "images.txt, line 1", "no camera with id 3"),
        ("images.txt", " 3 view#1.jpg", "", "images.txt, line 5", "keypoints need 3"),
        ("images.txt", "2.5 -1", "-1", "images.txt, line 2", "keypoints need 3"),
        ("images.txt", "2.5 -1", "2.5 77", "images.txt, line 1", "sees point 77"),
        ("images.txt", "\n5 1", "\n10 1", "images.txt, line 3", "id 10 is used twice"),
        ("points3D.txt", " 10 2\n", " 10 99\n", "points3D.txt, line 2", "keypoint 99 is out of range"),
        ("points3D.txt", " 10 2\n", " 10 3\n", "points3D.txt, line 2", "gives to point 898"),
        ("points3D.txt", " 10 2\n", " 10\n", "points3D.txt, line 2", "pairs"),
        ("points3D.txt", " 255 ", " 256 ", "points3D.txt, line 1", "colour"),
    ],
)
def test_errors_in_a_colmap_model(tmp_path, name, old, new, where, cause):
    texts = colmap_texts()
    with pytest.raises(th.io.FormatError, match=f"{where}: .*{cause}"):
        load(tmp_path, texts | {name: texts[name].replace(old, new, 1)})


def test_unknown_records_are_skipped_only_when_asked(tmp_path):
    with pytest.warns(th.io.DataWarning, match="3 unknown records .2 x 'ODD', 1 x 'EVEN'"):
        graph = load(tmp_path, "ODD 1\n" + EDGE + "odd\nEVEN x\n", skip_unknown=True)
    assert_same(graph, load(tmp_path, EDGE))


def test_rigs_without_frames_are_refused_unless_skipped(tmp_path):
    texts = colmap_texts() | {"rigs.txt": "1 1 CAMERA 3\n2 2 CAMERA 4 CAMERA 5 0\n"}
    with pytest.raises(th.io.FormatError, match="rigs.txt, line 2"):
        load(tmp_path, texts)
    with pytest.warns(th.io.DataWarning, match="rigs"):
        assert len(load(tmp_path, texts, skip_unknown=True).poses) == 4


def test_a_folder_that_is_not_a_model_points_to_one(tmp_path):
    (tmp_path / "sparse" / "0").mkdir(parents=True)
    with pytest.raises(th.io.FormatError, match="lacks cameras.txt.*try .*sparse.0"):
        th.io.read(tmp_path)


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress])
def test_damaged_and_oversized_archives(tmp_path, compress):
    with pytest.raises(th.io.FormatError, match="truncated"):
        th.io.read(save(tmp_path, SAMPLES["bal"], lambda t: compress(t.encode())[:-20]))
    path = save(tmp_path, EDGE + (" " * 99 + "\n") * 300_000, lambda t: compress(t.encode(), 1))
    tracemalloc.start()
    try:
        with pytest.raises(th.io.FormatError, match="limit of 25,000,000 bytes"):
            th.io.read(path, max_bytes=25_000_000)
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_an_endless_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(_text, "MAX_LINE", 1000)
    with pytest.raises(th.io.FormatError, match="line 2: the line is longer"):
        load(tmp_path, EDGE + "1" * 1_000_000)


INSERTS = [
    b"",
    b" ",
    b"\n",
    b"#",
    b"-",
    b",",
    b"nan",
    b"0",
    b"9" * 19,
    b"e400",
    b"\xff" * 8,
    b"\0",
    b"\xc2\x85",
    b"\x1c",
]
EDITS = st.lists(
    st.tuples(
        st.integers(0, 9999),
        st.sampled_from([0, 0, 1, 2, 8, 40, 10**6]),
        st.sampled_from([*INSERTS, b"\nFIX ", b"\nEQUIV ", b"\nEDGE3 "]) | st.binary(max_size=4),
        st.booleans(),
    ),
    min_size=1,
    max_size=3,
)


@pytest.mark.parametrize("name", [*SAMPLES, "colmap-binary", "gzip", "bzip2"])
@settings(max_examples=80)
@given(edits=EDITS, which=st.integers(0, 2))
def test_a_mutated_file_gives_a_result_or_a_format_error(tmp_path_factory, name, edits, which):
    folder = tmp_path_factory.mktemp("mutated")
    path = save(folder, SAMPLES.get(name.removesuffix("-binary"), SAMPLES["g2o-2d"]), HABITS.get(name, str.encode))
    if name == "colmap-binary":
        th.io.write(path, th.io.read(path), format=name)
    victim = sorted(path.iterdir())[which] if path.is_dir() else path
    data = victim.read_bytes()
    for place, removed, inserted, overwrite in edits:
        at = place % (len(data) + 1)
        data = data[:at] + inserted + data[at + (len(inserted) if overwrite else removed) :]
    victim.write_bytes(data)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", th.io.DataWarning)
        try:
            result = th.io.read(path)
        except th.io.FormatError as error:
            assert error.path.startswith(str(path)) and str(error).isprintable()
            assert error.line is not None or name == "colmap-binary"
            return
        th.io.write(folder / "again", result)
        assert_same(result, th.io.read(folder / "again"), ignore=["information_order"])
        if len(getattr(result, "edges", getattr(result, "observations", ()))):
            assert result.objective().dim() > 0
