"""Saves a run's answers as they come, so that an interrupted run can go on.

The file has one JSON object on each line: the settings, and then the answers. It is no run file, so it never passes.
"""

import json
import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dflash.errors import OptionError
from dflash.eval.backend import Backend
from dflash.eval.digest import digest
from dflash.eval.run import RequestResult, flat_settings
from dflash.eval.run_file import JOURNAL_KEY, RunFileError, read_request, request_json
from dflash.files import write_atomically

logger = logging.getLogger("dflash")

_VERSION = 1
# What a user changes after memory ran out, or what differs on the next machine. All other settings must stay.
_MAY_CHANGE = (
    *("prompts.hash", "model.name", "draft.name", "model.adapter.name"),
    *("hardware.name", "hardware.threads", "hardware.replicas", "server.concurrency"),
    *(f"options.{key}" for key in ("device", "dtype", "max_batch", "max_seq_len", "max_prefill_tokens")),
    *(f"options.kv_cache.{key}" for key in ("max_bytes", "pool_ratio", "avg_seq_len")),
)


class Entry(NamedTuple):
    result: RequestResult
    seconds: float  # of the run so far
    plain: bool  # whether it is from plain decoding, which a speedup is measured against


class Journal:
    """The file at `path`; with None, one in the user's cache folder that is named after the settings and the prompts.

    With `resume`, the run keeps the answers that the file holds. Without, its first answer replaces them.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, resume: bool = False) -> None:
        self.path, self.resume = None if path is None else Path(path), resume
        self.entries: list[Entry] = []
        """The answers that the file holds for this run."""
        self._named = self.path
        self._settings: dict[str, Any] = {}
        self._writes = self._begun = False

    def open(self, settings: dict[str, Any], hashes: Mapping[str, str], backend: Backend) -> list[Entry]:
        """Returns the answers that the run need not ask for. `hashes` are those of its prompts, by id."""
        path = self._named or cache_folder() / f"{digest([_identity(settings), list(hashes.items())])}.partial"
        self.path = path.with_name(f"{path.name}.{backend.replica}") if backend.replica else path
        self._settings, self._writes, self._begun = settings, backend.replica is not None, False
        self.entries = []
        if not self.resume:
            if self._writes and os.path.exists(self.path):
                logger.warning(f"warning: this run replaces the answers in {self.path}; --resume would keep them")
            return []
        entries = backend.gather(lambda: self._read(hashes))
        if not entries:
            logger.warning("warning: no answers of this run were saved, so it starts from the beginning")
        else:
            logger.warning(f"{len(entries)} answers are taken from {self.path}, and are not asked for again")
        return entries

    def add(self, entry: Entry) -> None:
        """Appends an answer. A file that cannot be written does not stop the run."""
        if not self._writes or self.path is None:
            return
        try:
            if not self._begun:
                self._begin(self.path)
            with self.path.open("a") as file:
                file.write(_line(entry))
            self.entries.append(entry)
        except (OSError, OptionError) as error:
            logger.warning(f"warning: no more answers are saved for --resume: {error}")
            self._writes = False

    def discard(self) -> None:
        """Deletes the file. Call it once the run is stored."""
        if self.path is not None and (self._begun or self.entries):
            with suppress(OSError):
                self.path.unlink()
        self.entries = []

    def _begin(self, path: Path) -> None:
        """Writes the file anew, which also drops a line that an interrupt has cut."""
        if self._named is None:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds the user's prompts
        head = json.dumps({JOURNAL_KEY: _VERSION, "settings": self._settings})
        write_atomically(path, "".join([head, "\n", *map(_line, self.entries)]))
        self._begun = True

    def _read(self, hashes: Mapping[str, str]) -> list[Entry]:
        if not self._writes or self.path is None:
            return []
        try:
            with self.path.open("rb") as file:
                self._require_same_settings(file.readline())
                entries = list(_entries(file))
        except FileNotFoundError:
            return []
        except OSError as error:
            raise self._refusal(f"it cannot be read: {error.strerror}") from None
        for result, _, _ in entries:
            if hashes.get(result.id) != result.prompt_hash:
                raise self._refusal(f"its prompt {result.id!r:.60} is not among these prompts, or has changed")
        self.entries = entries
        return list(entries)

    def _require_same_settings(self, first_line: bytes) -> None:
        try:
            head = json.loads(first_line)
            if head[JOURNAL_KEY] != _VERSION:
                raise self._refusal("another release wrote it")
            before, now = _identity(head["settings"]), _identity(self._settings)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise self._refusal("its first line is not the settings of a run") from None
        differing = [
            f"{key} was {before.get(key, 'unset'):.80} and is {now.get(key, 'unset'):.80}"
            for key in before | now
            if before.get(key) != now.get(key)
        ]
        if differing:
            raise self._refusal("; ".join(differing))

    def _refusal(self, cause: str) -> RunFileError:
        return RunFileError(f"the run in {self.path} cannot be resumed: {cause}. To start anew, leave out --resume")


def _line(entry: Entry) -> str:
    return f'{{"seconds":{entry.seconds},"plain":{json.dumps(entry.plain)},"request":{request_json(entry.result)}}}\n'


def _entries(lines: Iterator[bytes]) -> Iterator[Entry]:
    """Yields the answers. A line that is cut or damaged is passed over, so its prompt is asked again."""
    for line in lines:
        with suppress(ValueError, LookupError, TypeError, OverflowError, RecursionError):
            content = json.loads(line)
            if 0 <= content["seconds"] < float("inf"):
                yield Entry(read_request(content["request"]), float(content["seconds"]), content["plain"] is True)


def _identity(settings: Mapping[str, Any]) -> dict[str, str]:
    return {key: value for key, value in flat_settings(settings) if key not in _MAY_CHANGE}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "dflash" / "runs"
