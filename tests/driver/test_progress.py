import io
import time

import pytest
from checks import x

from compilefarm._driver import progress


class Terminal(io.StringIO):
    def isatty(self):
        return True


def slow(a):
    time.sleep(1.5)
    return a


def broken(a):
    raise ValueError


def test_a_terminal_shows_counts_and_what_is_compiling(farm, monkeypatch):
    farm.compile_all(abs, (x,))
    monkeypatch.setattr("sys.stderr", screen := Terminal())
    monkeypatch.setattr("tqdm.std._screen_shape_wrapper", lambda: lambda _: (200, 50))
    farm.compile_all({"known": abs, "broken": broken, "slow\x1b[2J": slow}, (x,), errors="defer")
    frames = screen.getvalue().split("\r")
    assert any("compiling" in frame and "slow?[2J" in frame for frame in frames)
    assert "3/3 done" in frames[-1] and frames[-1].rstrip().endswith("1 cached, 1 failed")


@pytest.mark.parametrize(("stream", "option"), [(io.StringIO, None), (Terminal, False)])
def test_logs_stay_silent_and_so_does_a_terminal_if_asked(farm, monkeypatch, stream, option):
    monkeypatch.setattr("sys.stderr", screen := stream())
    farm.compile_all(slow, (x,), progress=option)
    assert screen.getvalue() == ""


def test_quick_work_shows_nothing_unless_asked(farm, monkeypatch):
    monkeypatch.setattr(progress, "_PATIENCE", 600)
    monkeypatch.setattr("sys.stderr", screen := Terminal())
    farm.compile_all(abs, (x,))
    assert screen.getvalue() == ""
    monkeypatch.setattr("sys.stderr", log := io.StringIO())
    farm.compile_all(abs, (x,), progress=True)
    assert "1/1 done" in log.getvalue()
