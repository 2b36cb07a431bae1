"""Where a checkpoint's files come from: a folder or the hub. Only JSON, tokenizer files and safetensors are read."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import is_offline_mode

from dflash import known
from dflash.errors import CheckpointError, OptionError
from dflash.models.loading.hub import HubError, NoRevisionError, NotFoundError, Repository
from dflash.models.loading.weight_file import opened, usual_name

CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS = "config.json", "adapter_config.json", "adapter_model.safetensors"
VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
WEIGHTS = _SINGLE, _INDEX
_FIRST_FILES = {"target": (CONFIG, ADAPTER_CONFIG), "drafter": (CONFIG,), "adapter": (ADAPTER_CONFIG,)}
# A file on the left is not missed if one on the right is there.
_REPLACED_BY = {
    _SINGLE: (_INDEX,),
    **dict.fromkeys(VOCABULARIES, VOCABULARIES),
    **dict.fromkeys(("merges.txt", "added_tokens.json", "special_tokens_map.json"), ("tokenizer.json",)),
}
_NEEDED = (CONFIG, *WEIGHTS, *VOCABULARIES, "tokenizer_config.json")

logger = logging.getLogger("dflash")


class UnavailableError(CheckpointError):
    """The hub did not give a file. That says nothing about the checkpoint itself."""


class Source:
    """Fetches a file when it is first asked for, always from the same commit.

    A model in the cache does not wait for a hub that is down. The cache may not say whether the model has some other
    file: a needed one is then waited for, and an optional one is left out with a warning.
    """

    def __init__(self, name: str, role: str, revision: str | None = None) -> None:
        self.name = name
        self.label = f"the {role} {name}"
        path = Path(name).expanduser()
        if role == "drafter" and name == known.DEFAULT_NAME and not path.is_dir():
            path = Path(known.DEFAULT_DRAFTER)
        try:
            self.local = path.is_dir()
            is_file = path.is_file()
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{self.label} cannot be opened: {error}") from None
        if is_file:
            raise CheckpointError(f"{self.label} is a file; pass the folder that holds {_FIRST_FILES[role][0]}")
        if not self.local and (name.startswith((".", "/", "~")) or name.count("/") > 1):
            raise CheckpointError(f"{self.label}: there is no such folder")
        if self.local and revision is not None:
            option = "draft_revision" if role == "drafter" else "revision"
            raise OptionError(f"{option} is for a hub id, and {self.label} is a folder; leave {option} out")
        self._absent: set[str] = set()
        self._fetching = False  # once a download has worked, nothing is left out for want of an answer
        self._hub_is_down = False
        self.folder = path if self.local else self._snapshot(Repository(name, revision), role)
        self.commit = None if self.local else self.folder.name  # a snapshot's folder is named after its commit
        self._repository = Repository(name, self.commit)

    def _snapshot(self, repository: Repository, role: str) -> Path:
        first_files = _FIRST_FILES[role]
        cached = next(filter(None, map(repository.cached, first_files)), None)
        if cached and self._will_do(repository, cached):
            return cached.parent
        errors = []
        for file in first_files:
            try:
                folder = repository.download(file).parent
            except NoRevisionError:
                raise UnavailableError(
                    f"{self.label} has no revision {repository.revision!r}; give one of its branches, tags or commits"
                ) from None
            except HubError as error:
                if not isinstance(error, NotFoundError):
                    raise self._not_given(file, error, role) from None
                errors.append(error)
            else:
                self._fetching = cached is None or folder != cached.parent
                return folder
        raise self._not_given(first_files[0], errors[0], role)

    def _not_given(self, file: str, error: HubError, role: str) -> UnavailableError:
        advice = "check the name and the network, and for a private or gated model run `hf auth login`"
        if role == "drafter":
            advice += ". To decode plainly, pass draft=None (--no-draft)"
        return UnavailableError(f"{self.label} is no folder, and the hub did not give its {file}: {error}; {advice}")

    def _will_do(self, repository: Repository, cached: Path) -> bool:
        """Tells whether the cached file is of the wanted commit, or the hub cannot say which that is."""
        commit = cached.parent.name
        if repository.revision == commit:
            return True
        try:
            return repository.commit_of(cached.name) in (commit, None)
        except NotFoundError:
            return False
        except HubError as error:
            self._hub_is_down = True
            if not is_offline_mode():
                logger.warning(f"{self.label}: using the cached commit {commit[:12]}, since the hub failed: {error}")
            return True

    def has(self, file: str, needed: bool = False) -> bool:
        """Fetches the file if it is on the hub. `needed` says that the model cannot do without it."""
        if not self._is_settled(file):
            replaced = any((self.folder / other).is_file() for other in _REPLACED_BY.get(file, ()))
            if self._fetching or ((needed or file in _NEEDED) and not replaced) or self._is_on_hub(file, replaced):
                self._fetch(file)
        return (self.folder / file).is_file()

    def offers(self, *files: str) -> bool:
        """Tells whether any of these files exists, fetching none while the hub answers. All count as optional."""
        return any((self.folder / file).is_file() for file in files) or any(
            not self._is_settled(file) and self._is_on_hub(file) for file in files
        )

    def _is_settled(self, file: str) -> bool:
        if self.local or file in self._absent:
            return True
        return (self.folder / file).is_file() or self._repository.known_to_lack(file)

    def _is_on_hub(self, file: str, quietly: bool = False) -> bool:
        if not self._hub_is_down:
            try:
                self._repository.commit_of(file)
                return True
            except HubError as error:
                self._hub_is_down = not isinstance(error, NotFoundError)
        if self._hub_is_down and self._fetching:
            self._fetch(file)
            return (self.folder / file).is_file()
        if self._hub_is_down and not quietly:
            logger.warning(f"{self.label}: going on without {file}; it is not cached, and the hub cannot be asked")
        self._absent.add(file)
        return False

    def _fetch(self, file: str) -> None:
        try:
            self._repository.download(file)
            self._fetching = True
        except NotFoundError:
            self._absent.add(file)
        except HubError as error:
            raise UnavailableError(
                f"{self.label}: {file} is not cached, and the hub did not give it: {error}; try again when the hub "
                f"answers, or if the model has no such file, pass the folder {self.folder}"
            ) from None

    def json(self, file: str) -> dict[str, Any]:
        if not self.has(file, needed=True):
            raise CheckpointError(f"{self.label} has no {file}")
        try:
            content = json.loads((self.folder / file).read_bytes(), object_pairs_hook=_without_conflicts)
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{self.label}: {file} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{self.label}: {file} must hold a JSON object")
        return content

    def weight_files(self) -> list[Path]:
        names = [_SINGLE]
        if not self.has(_SINGLE) and self.has(_INDEX):
            names = sorted(set(self.weight_map().values()))
        return [self.weight_file(name) for name in names]

    def weight_map(self) -> dict[str, str]:
        """Returns the file that the index gives for each tensor."""
        files = self.json(_INDEX).get("weight_map")
        files = files if isinstance(files, dict) else {}
        if not files or not all(isinstance(name, str) and Path(name).name == name for name in files.values()):
            raise CheckpointError(f"{self.label}: weight_map in {_INDEX} must name files in the same folder")
        return files

    def names_in(self, file: str) -> list[str]:
        """Lists the tensors of a weight file, or none if there is no such file. Only its header is fetched."""
        if (self.folder / file).is_file():
            with opened(self.folder / file, self.label) as weights:
                return list(weights.keys())
        try:
            return [] if self._is_settled(file) else self._repository.tensor_names(file)
        except NotFoundError:
            return []
        except HubError as error:
            raise UnavailableError(f"{self.label}: {file} is not cached, and the hub failed: {error}") from None

    def weight_file(self, name: str) -> Path:
        if not self.has(name, needed=True):
            raise CheckpointError(
                f"{self.label} has no {name}; weights are read from safetensors, and never from a pickle"
            )
        return self.folder / name

    def tensor_names(self) -> set[str]:
        """Leaves out a damaged file, which loading reports."""
        names: set[str] = set()
        for file in self.weight_files():
            with suppress(CheckpointError), opened(file, self.label) as weights:
                names.update(map(usual_name, weights.keys()))
        return names


def _without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key added by hand often has a twin further down, which would silently win."""
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content and content[key] != value:
            raise ValueError(f"it gives {key!r} twice, with different values")
        content[key] = value
    return content
