"""The driver's handle on a worker process."""

import os
import pickle
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from versus.order import Order

_SCRIPTS = Path(__file__).resolve().parents[1]
_TAIL_LINES = 12


class Process:
    def __init__(self, job_name: str, order: Order, python: str, log: Path) -> None:
        self.job_name, self.order, self._log = job_name, order, log
        self.is_ready = self.is_done = False
        self._read = 0
        search = os.pathsep.join(filter(None, (str(_SCRIPTS), str(_SCRIPTS.parent), os.environ.get("PYTHONPATH"))))
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [python, "-u", "-m", "versus.worker"],
                env=os.environ | {"PYTHONPATH": search},
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # vLLM starts processes of its own, which must end with it
            )
        self._send(pickle.dumps(order))

    def __str__(self) -> str:
        return f"{self.order.engine} on {self.job_name}"

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def news(self) -> list[dict[str, Any]]:
        """Returns the reports since the last call."""
        reports = self.order.reports()[self._read :]
        self._read += len(reports)
        self.is_ready |= any("ready" in report for report in reports)
        self.is_done |= any("done" in report for report in reports)
        return reports

    def give_turn(self) -> None:
        self._send(b"\n")

    def end(self) -> None:
        if self._process.stdin.closed:  # it has been ended, and its id may now be another's
            return
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._process.stdin.close()

    def log_tail(self) -> str:
        """vLLM's last error only points to an earlier one, so the first errors come too."""
        lines = self._log.read_text(errors="replace").splitlines()
        errors = [line for line in lines[:-_TAIL_LINES] if "Error:" in line][:4]
        return "\n".join(f"    {line[-240:]}" for line in errors + lines[-_TAIL_LINES:])

    def _send(self, data: bytes) -> None:
        with suppress(BrokenPipeError):  # its exit code tells of that
            self._process.stdin.write(data)
