"""A result file is whole or untouched."""

import errno
import os
import stat
from pathlib import Path

import pytest

from dflash import OptionError
from dflash.files import check_writable, write_atomically


def test_writes_utf8_into_new_folders(tmp_path):
    path = tmp_path / "a" / "b" / ("x" * 250)
    check_writable(path)
    assert list(tmp_path.iterdir()) == []
    write_atomically(path, "é\n\ud800")
    assert path.read_bytes() == b"\xc3\xa9\n\\ud800"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch, failure):
    def fail(_):
        raise failure

    path = tmp_path / "run.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OptionError if isinstance(failure, OSError) else KeyboardInterrupt):
        write_atomically(path, "new")
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


def test_a_link_stays_a_link_and_a_private_file_private(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    write_atomically(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (True, b"new", 0o600)


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    check_writable(pipe)
    write_atomically(pipe, "new")
    assert (os.read(reader, 9), pipe.is_fifo()) == (b"new", True)
    os.close(reader)


def test_a_stream_that_goes_to_a_file_keeps_what_it_holds(tmp_path):
    """As in `--json /dev/stdout >> log`."""
    with (tmp_path / "log").open("ab", buffering=0) as log:
        log.write(b"before ")
        write_atomically(Path(f"/dev/fd/{log.fileno()}"), "result")
        log.write(b" after")
    assert (tmp_path / "log").read_text() == "before result after"


@pytest.mark.parametrize(
    "name", ["", "file/below", "x" * 300, "loop", "dangling", "a\0b"], ids=lambda name: repr(name[:9])
)
def test_a_bad_destination_is_refused_before_and_after(tmp_path, name):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "dangling").symlink_to("file/below")
    with pytest.raises(OptionError, match=tmp_path.name):
        check_writable(tmp_path / name)
    with pytest.raises(OptionError, match="cannot be written"):
        write_atomically(tmp_path / name, "new")
