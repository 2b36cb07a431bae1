"""Watches the lines that the package runs. A count of them is a cost that no clock can disturb."""

import sys
from contextlib import contextmanager


@contextmanager
def at_each_line(action, packages=("dflash.",)):
    def local(frame, event, argument):
        if event == "line":
            action(frame)
        return local

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: local if frame.f_globals.get("__name__", "").startswith(packages) else None)
    try:
        yield
    finally:
        sys.settrace(before)


def lines_run(work):
    lines = []
    with at_each_line(lambda frame: lines.append(None)):
        work()
    return len(lines)
