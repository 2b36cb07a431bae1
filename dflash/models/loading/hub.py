"""The hub's client, with a quick question for models that are cached and so need not wait for it."""

import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, constants, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import disable_progress_bars

QUICK_SECONDS = 3.0
_RETRY_SECONDS = 60  # a hub that hung is not asked again for so long, or each repository would wait in turn
_hung_until: dict[str, float] = {}


class HubError(Exception):
    """The hub did not give a file. Unless it is a `NotFoundError`, the file may exist all the same."""


class NotFoundError(HubError):
    """The hub answered that there is no such repository, revision or file."""


class NoRevisionError(NotFoundError):
    """The repository exists, and has no such branch, tag or commit."""


@dataclass(frozen=True)
class Repository:
    """Files are asked for by name, since some mirrors of the hub cannot list a repository."""

    name: str
    revision: str | None = None

    def cached(self, file: str) -> Path | None:
        found = self._look_up(file)
        return Path(found) if isinstance(found, str) else None

    def known_to_lack(self, file: str) -> bool:
        """Tells whether the cache remembers the hub's answer that there is no such file."""
        found = self._look_up(file)
        return found is not None and not isinstance(found, str)

    def _look_up(self, file: str) -> object:
        try:
            return try_to_load_from_cache(self.name, file, revision=self.revision)
        except (OSError, ValueError):  # a name that is no hub id, which a download reports
            return None

    def download(self, file: str) -> Path:
        """Fetches a file into the cache, with the client's own timeouts and retries."""
        try:
            with nullcontext() if file.endswith(".safetensors") else disable_progress_bars():
                return Path(hf_hub_download(self.name, file, revision=self.revision))
        except Exception as error:  # the client's errors share no base class
            raise _translated(error) from None

    def tensor_names(self, file: str) -> list[str]:
        """Reads the header of a safetensors file, and fetches no more of it."""
        try:
            return list(HfApi().parse_safetensors_file_metadata(self.name, file, revision=self.revision).tensors)
        except Exception as error:
            raise _translated(error) from None

    def commit_of(self, file: str) -> str | None:
        """Asks once, and waits for `QUICK_SECONDS` at most. A thread asks, since no timeout covers a DNS look-up."""
        silence = HubError(f"no answer within {QUICK_SECONDS:g} s")
        if time.monotonic() < _hung_until.get(constants.ENDPOINT, 0):
            raise silence
        answer: Future[str | None] = Future()

        def ask() -> None:
            try:
                url = hf_hub_url(self.name, file, revision=self.revision)
                answer.set_result(get_hf_file_metadata(url, timeout=2 * QUICK_SECONDS).commit_hash)
            except Exception as error:
                if isinstance(error, EntryNotFoundError):
                    with suppress(Exception):  # only a download makes the cache remember that there is no such file
                        hf_hub_download(self.name, file, revision=self.revision)
                answer.set_exception(_translated(error))

        threading.Thread(target=ask, name="dflash-hub", daemon=True).start()
        try:
            return answer.result(QUICK_SECONDS)
        except TimeoutError:
            _hung_until[constants.ENDPOINT] = time.monotonic() + _RETRY_SECONDS
            raise silence from None


def _translated(error: Exception) -> HubError:
    root = error if hasattr(error, "response") else error.__cause__ or error
    status = getattr(getattr(root, "response", None), "status_code", None)
    cause = " ".join(str(root).split())[:400] or type(root).__name__
    if isinstance(root, RevisionNotFoundError):
        return NoRevisionError(cause)
    return NotFoundError(cause) if status == 404 else HubError(cause)
