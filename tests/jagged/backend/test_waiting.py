"""The notice that a long compile gives."""

import gc
import io
import sys
import threading

import pytest

from jagged.backend.compiler import waiting


class Stream(io.StringIO):
    def __init__(self, terminal):
        super().__init__()
        self.terminal = terminal
        self.flushed = threading.Event()

    def isatty(self):
        return self.terminal

    def flush(self):
        self.flushed.set()


class NotebookStream(Stream):
    __module__ = "ipykernel.iostream"


def watch(monkeypatch, stream, waited):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(waiting, "_PATIENCE", 1000.0)
    monkeypatch.setattr(waiting, "_waited", waited)
    monkeypatch.setattr(waiting, "_told", False)
    return stream


@pytest.mark.parametrize(("kind", "terminal"), [(Stream, True), (NotebookStream, False)])
def test_someone_who_has_waited_is_told_once_while_it_compiles(monkeypatch, kind, terminal):
    stream = watch(monkeypatch, kind(terminal), waited=1000.0)
    for _ in range(2):
        with waiting.compiling():
            assert stream.flushed.wait(60)
    assert stream.getvalue().count("They are cached") == 1


@pytest.mark.parametrize(("terminal", "waited"), [(False, 1000.0), (True, 0.0)])
def test_nothing_is_said_to_a_log_or_after_a_short_wait(monkeypatch, terminal, waited):
    stream = watch(monkeypatch, Stream(terminal), waited)
    with waiting.compiling():
        stream.flushed.wait(0.05)
    assert stream.getvalue() == ""


def test_a_failed_compile_leaves_no_thread_and_the_collector_as_it_was(monkeypatch):
    watch(monkeypatch, Stream(terminal=True), waited=0.0)
    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt), waiting.compiling():
        raise KeyboardInterrupt
    assert gc.isenabled() and threading.active_count() == before
