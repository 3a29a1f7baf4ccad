import os

import pytest

from mechstat import MechstatError
from mechstat.core.files import check_writable, write_atomically


def test_a_failed_write_keeps_the_old_contents(tmp_path, monkeypatch):
    def fail(file):
        raise OSError("disk gone")

    (tmp_path / "file").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(MechstatError, match="disk gone"):
        write_atomically(tmp_path / "file", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "file")
    write_atomically(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_bytes() == b"new"


def test_the_longest_legal_name_can_be_written(tmp_path):
    path = check_writable(tmp_path / "new" / ("x" * 255))
    write_atomically(path, b"new")
    assert path.read_bytes() == b"new"


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for attempt in (check_writable, lambda path: write_atomically(path, b"")):
        with pytest.raises(MechstatError, match="device or a pipe"):
            attempt(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(("name", "message"), [(".", "is a folder"), ("file/page.html", "is a file, not a folder")])
def test_an_unwritable_path_is_refused(tmp_path, name, message):
    (tmp_path / "file").touch()
    with pytest.raises(MechstatError, match=message):
        check_writable(tmp_path / name)
