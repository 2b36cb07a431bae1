"""Where a measuring command's results go. A file that cannot be written costs neither the figures nor the others."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from dflash.cli.command import Given
from dflash.errors import OptionError
from dflash.files import check_writable, write_atomically

if TYPE_CHECKING:
    from dflash.eval.run import Run


def check_outputs(given: Given) -> None:
    """Refuses a destination that cannot be written, or that is another of the command's files."""
    inputs = {"prompts": "--prompts", "baseline": "--baseline", "base": "the baseline", "new": "the new run"}
    taken = {os.path.realpath(given[key]): name for key, name in inputs.items() if given.get(key)}
    if (journal := journal_path(given)) and taken.setdefault(os.path.realpath(journal), "") != "":
        raise OptionError(f"--out would save its answers to {journal}, which the command reads")
    for key in ("out", "report", "junit", "markdown"):
        if key in given:
            path: Path = given[key]
            check_writable(path)
            other = taken.setdefault(os.path.realpath(path), f"--{key}")
            if other != f"--{key}" and (path.is_file() or not path.exists()):
                raise OptionError(f"--{key} would overwrite {path}, which is also {other or 'for --resume'}")


class Results:
    """Spans a command. Its files' errors are raised at the end, and after any error the saved answers stay."""

    def __init__(self, given: Given) -> None:
        from dflash.eval import Journal

        self.journal = Journal(journal_path(given), given.get("resume", False))
        self._given = given
        self._failures: list[str] = []
        self._is_whole = True  # no request is left to be asked again

    def write_run(self, run: "Run") -> None:
        from dflash import eval as evaluation

        self._is_whole = all(request.finish_reason in ("stop", "length") for request in run.requests)
        self._attempt("out", lambda path: evaluation.save_run(run, path))
        self.write("report", lambda: evaluation.render_report(run))

    def write(self, key: str, render: Callable[[], str]) -> None:
        """Writes the file of the flag `key`, if that was given."""
        self._attempt(key, lambda path: write_atomically(path, render()))

    def __enter__(self) -> "Results":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None and not self._failures and self._is_whole:
            self.journal.discard()
            return
        self._tell_what_is_saved()
        if error is None and self._failures:
            raise OptionError("; ".join(self._failures))

    def _attempt(self, key: str, write: Callable[[Path], None]) -> None:
        if key in self._given:
            try:
                write(self._given[key])
            except OptionError as error:
                self._failures.append(str(error))

    def _tell_what_is_saved(self) -> None:
        from dflash.eval.intervals import pooled
        from dflash.eval.text import figure

        if saved := [entry.result for entry in self.journal.entries if not entry.plain]:
            print(
                f"{len(saved)} answers, with an acceptance length of {figure(pooled(saved))}, are saved in "
                f"{self.journal.path}; the same command with --resume keeps them",
                file=sys.stderr,
            )


def journal_path(given: Given) -> Path | None:
    """Returns the place beside `--out`, or None if that is no ordinary file."""
    out: Path | None = given.get("out")
    if out is None or str(out).startswith("/dev/") or (os.path.exists(out) and not os.path.isfile(out)):
        return None
    return out.with_name(f"{out.name}.partial")
