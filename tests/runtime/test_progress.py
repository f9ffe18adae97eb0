"""The progress line: drawn and erased on a terminal, and silent elsewhere."""

import io
import sys
import threading

import pytest

from jaxmarkov.runtime import progress


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.is_written = threading.Event()

    def isatty(self):
        return True

    def flush(self):
        self.is_written.set()

    def wait_for_text(self, text):
        while text not in self.getvalue():
            assert self.is_written.wait(30)
            self.is_written.clear()


def test_nested_tasks_share_one_line_that_is_erased_after_an_error(monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0.0)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())

    def generate_refits():
        yield 1
        with progress.show_progress("compiling"):
            terminal.wait_for_text("\rRefit 1 of 2,000, compiling (")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        progress.collect_with_progress(generate_refits(), "refit", 2000)
    *_, last_line, blank, rest = terminal.getvalue().split("\r")
    assert (blank, rest) == (" " * len(last_line), "")
    with progress.show_progress("fitting"):
        terminal.wait_for_text("\rFitting (")


@pytest.mark.parametrize(("stream_type", "delay_seconds"), [(io.StringIO, 0.0), (Terminal, 600.0)])
def test_redirected_or_short_work_prints_nothing(monkeypatch, stream_type, delay_seconds):
    monkeypatch.setattr(progress, "DELAY_SECONDS", delay_seconds)
    monkeypatch.setattr(sys, "stderr", stream := stream_type())
    assert progress.collect_with_progress(range(3), "refit", 3) == [0, 1, 2]
    assert stream.getvalue() == ""
