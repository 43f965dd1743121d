"""A long compile says so to a person, and to nobody else."""

import io
import sys
import threading

import pytest

from numbasoftmax import cache, compile_thread


class Stream(io.StringIO):
    def __init__(self, terminal=False):
        super().__init__()
        self.isatty, self.written = lambda: terminal, threading.Event()

    def flush(self):
        self.written.set()


class Notebook(Stream):
    __module__ = "ipykernel.iostream"


@pytest.fixture(autouse=True)
def loud(monkeypatch):
    monkeypatch.delenv("NUMBASOFTMAX_QUIET", raising=False)


@pytest.mark.parametrize("name", ["stderr", "stdout"], ids=["terminal", "notebook"])
def test_a_long_compile_says_so_and_then_rubs_it_out(monkeypatch, name):
    stream = Stream(terminal=True) if name == "stderr" else Notebook()
    monkeypatch.setattr(sys, name, stream)
    monkeypatch.setattr(compile_thread, "PATIENCE", 0)

    def build():
        assert stream.written.wait(60)
        return stream.getvalue().encode()

    assert cache.fetch("cpu", [None], build).decode() == compile_thread.MESSAGE
    assert stream.getvalue() == f"{compile_thread.MESSAGE}\r{' ' * len(compile_thread.MESSAGE)}\r"


def test_a_short_compile_says_nothing(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := Stream(terminal=True))
    monkeypatch.setattr(compile_thread, "PATIENCE", 3600)
    cache.fetch("cpu", [None], bytes)
    assert not stream.getvalue()


def test_nobody_watches_a_pipe_or_a_closed_stream_or_a_quiet_notebook(monkeypatch):
    closed = io.StringIO()
    closed.close()
    for stream in Stream(), closed, None:
        monkeypatch.setattr(sys, "stderr", stream)
        assert compile_thread.screen() is None
    monkeypatch.setattr(sys, "stdout", Notebook())
    monkeypatch.setenv("NUMBASOFTMAX_QUIET", "1")
    assert compile_thread.screen() is None
