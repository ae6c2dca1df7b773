"""The download of the public data sets, from a server on this computer."""

import bz2
import functools
import hashlib
import http.server
import threading

import pytest

from benchmarks import data as download

CONTENT = b"VERTEX_SE2 0 0 0 0\n"


@pytest.fixture
def server(tmp_path, monkeypatch):
    (served := tmp_path / "served/graphs").mkdir(parents=True)
    (served / "a.g2o").write_bytes(CONTENT)
    (served / "a.g2o.bz2").write_bytes(bz2.compress(CONTENT))
    (served / "moved.g2o").write_bytes(b"<html>It has moved.</html>")
    monkeypatch.setenv("SOLVER_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}"
        running.shutdown()


def entry(path, address):
    return download.DataSet(path, hashlib.sha256(CONTENT).hexdigest(), address, "its authors' page", "")


def test_right_files_are_kept_and_the_others_named(server, capsys):
    names = {"plain": "a.g2o", "packed": "a.g2o.bz2", "wrong": "moved.g2o", "gone": "none.g2o"}
    entries = [entry(f"new/{path}", f"{server}/graphs/{name}") for path, name in names.items()]
    assert download.main([], [*entries, entry("manual", "")]) == 1
    assert {p.name: p.read_bytes() for p in download.folder().glob("*/*")} == {"plain": CONTENT, "packed": CONTENT}
    *faults, total = capsys.readouterr().out.splitlines()
    for line, words in zip(faults, ["another checksum", "404", "no fixed address"], strict=True):
        assert words in line and "its authors' page" in line
    assert total.startswith("2 of 5 files")


def test_a_mirror_serves_every_file_and_a_changed_one_is_left_alone(server, capsys):
    entries = [entry("graphs/a.g2o", "")]
    assert download.main(["--mirror", server], entries) == download.main([], entries) == 0
    (changed := download.folder() / "graphs/a.g2o").write_bytes(b"edited")
    assert download.main(["--mirror", server], entries) == 1
    assert changed.read_bytes() == b"edited" and "move it away" in capsys.readouterr().out


def test_the_listed_checksums_are_those_of_the_files(data):
    for listed in download.listed():
        assert hashlib.sha256(data(listed.path).read_bytes()).hexdigest() == listed.sha256, listed.path
        assert listed.source and listed.credit
