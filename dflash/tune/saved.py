"""Saves each candidate as soon as it is timed, so that an interrupted search can go on."""

import json
import logging
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dflash import checks
from dflash.errors import OptionError
from dflash.eval.digest import digest
from dflash.eval.journal import cache_folder
from dflash.eval.run_file import read_request
from dflash.files import write_atomically
from dflash.tune.candidate import Candidate, Timing

logger = logging.getLogger("dflash")


class SavedTimings:
    """The file at `path`; with None, one in the user's cache folder. `job` holds all that a timing depends on."""

    def __init__(self, path: Path | None, job: dict[str, Any]) -> None:
        self._job = {part: digest(value) for part, value in job.items()}
        self._in_cache = path is None
        self.path = path or cache_folder() / f"tune-{digest(self._job)}.partial"
        self.is_written = False
        self._failed = False

    def read(self) -> list[Candidate]:
        try:
            content = json.loads(self.path.read_bytes())
            if changed := [part for part, value in self._job.items() if content["job"][part] != value]:
                raise self._refusal(f"these have changed: {', '.join(changed)}")
            candidates = [_candidate(entry) for entry in content["candidates"]]
        except FileNotFoundError:
            logger.warning("warning: no timings of this search were saved, so it starts from the beginning")
            return []
        except OptionError:
            raise
        except (ValueError, LookupError, TypeError, RecursionError):
            raise self._refusal("it is damaged, or another command wrote it") from None
        self.is_written = True
        return candidates

    def write(self, candidates: list[Candidate]) -> None:
        """A file that cannot be written does not stop the search."""
        if self._failed:
            return
        try:
            if self._in_cache:
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds answers to users' prompts
            write_atomically(self.path, json.dumps({"job": self._job, "candidates": [*map(asdict, candidates)]}))
            self.is_written = True
        except (OSError, OptionError) as error:
            logger.warning(f"warning: no more timings are saved for --resume: {error}")
            self._failed = True

    def discard(self) -> None:
        with suppress(OSError):
            self.path.unlink()

    def _refusal(self, cause: str) -> OptionError:
        return OptionError(f"the search in {self.path} cannot be resumed: {cause}. To start anew, leave out --resume")


def _candidate(entry: dict[str, Any]) -> Candidate:
    timings = []
    for timing in entry["timings"]:
        answers, seconds = [*map(read_request, timing["answers"])], timing["seconds"]
        if len(answers) != len(seconds) or not all(map(checks.is_positive, seconds)):
            raise ValueError("each answer must have its seconds")
        timings.append(Timing(answers, seconds))
    return Candidate(entry["settings"], entry["identity"], entry["block_size"], timings, entry["skipped"])
