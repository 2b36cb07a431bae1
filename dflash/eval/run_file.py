"""The stored form of a run. Every later release must open every version that was ever written."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, get_args

from dflash.errors import DFlashError
from dflash.eval.run import Difference, RequestResult, Resolution, Run, Speedup, are_parts_of
from dflash.eval.summary import summarize
from dflash.files import write_atomically
from dflash.request import FinishReason

FORMAT_VERSION = 1
JOURNAL_KEY = "partial_run_version"  # opens the file of a run that has not ended
MAX_BYTES = 2**30
_MAX_COUNT = 2**40
_MAX_EMITTED = 4096
_LOCAL_DEFAULTS = (
    ("resolution", "steps"),
    ("wave", None),
    ("answer_tokens", None),
    ("parts", ""),
)  # these are not written


class RunFileError(DFlashError):
    """A run file is missing, damaged, or of a later format."""


def save_run(run: Run, path: str | os.PathLike[str]) -> None:
    """Writes a run file atomically. It is ASCII, with a line for each request, so that it diffs well."""
    head = {
        "format_version": FORMAT_VERSION,
        "settings": run.settings,
        "summary": asdict(summarize(run)),
        "seconds": run.seconds,
        "speedup": run.speedup and asdict(run.speedup),
    }
    lines = ",\n".join(f"    {request_json(request)}" for request in run.requests)
    opening = json.dumps(head, indent=2).removesuffix("\n}")
    write_atomically(Path(path), f'{opening},\n  "requests": [\n{lines}\n  ]\n}}\n')


def request_json(request: RequestResult) -> str:
    fields = {key: value for key, value in vars(request).items() if (key, value) not in _LOCAL_DEFAULTS}
    return json.dumps(fields, separators=(",", ":"))


def read_request(entry: Any, where: str = "") -> RequestResult:
    """Reads what `request_json` wrote, once parsed. It raises `ValueError` if that is damaged."""
    values = _fields(entry, where, _REQUEST, _REQUEST_DETAILS)
    if len(values["token_ids"]) > 1 and not values["emitted"]:
        raise ValueError(f"{where}it has {len(values['token_ids'])} tokens, but emitted is empty")
    if not are_parts_of(values["emitted"], values.get("parts", "")):
        raise ValueError(f"{where}parts must have one of the letters r, a and t for each entry of emitted")
    values["id"] = str(values["id"])
    return RequestResult(**values)


def load_run(path: str | os.PathLike[str]) -> Run:
    """Reads a run file. Its `summary` is not read: `summarize` computes that from the requests."""
    content = _document(Path(path))
    if not isinstance(content, dict) or "format_version" not in content:
        raise RunFileError(f"{path} is not a run file: it has no format_version; `dflash eval --out` writes one")
    try:
        version = _fields(content, "", {"format_version": _COUNT})["format_version"]
        if version != FORMAT_VERSION:
            advice = "; upgrade dflash-engine" if version > FORMAT_VERSION else ""
            raise RunFileError(f"{path} has format_version {version}, and this release reads {FORMAT_VERSION}{advice}")
        return _run(content)
    except ValueError as error:
        raise RunFileError(f"the run file {path} is damaged: {error}") from None


def _document(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_BYTES
            data = b"" if too_large else file.read(MAX_BYTES + 1)
        if too_large or len(data) > MAX_BYTES:
            raise RunFileError(f"the run file {path} is larger than {MAX_BYTES:,} bytes")
        if data.startswith(b"version https://git-lfs"):
            raise RunFileError(f"{path} is a Git LFS pointer; fetch the run file with `git lfs pull`")
        if data.startswith(f'{{"{JOURNAL_KEY}"'.encode()):
            raise RunFileError(f"{path} is a partial run; finish it by giving the same command --resume")
        return json.loads(data)  # it tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte order mark
    except OSError as error:
        raise RunFileError(f"the run file {path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise RunFileError(f"{path} is not a run file, or is cut short: it is not valid JSON ({error})") from None


class _Rule(NamedTuple):
    expects: str  # for the error message
    fits: Callable[[Any], bool]


def _counts(low: int, high: int) -> _Rule:
    def fits(value: Any) -> bool:
        if not isinstance(value, list) or not set(map(type, value)) <= {int}:
            return False
        return not value or (min(value) >= low and max(value) <= high)

    return _Rule(f"a list of whole numbers from {low} to {high}", fits)


_COUNT = _Rule("a whole number", lambda value: type(value) is int and 0 <= value <= _MAX_COUNT)
_NUMBER = _Rule("a number", lambda value: type(value) in (int, float) and abs(value) < 1e300)
_SECONDS = _Rule("a time above 0", lambda value: _NUMBER.fits(value) and value > 0)
_TEXT = _Rule("text", lambda value: isinstance(value, str))
_OBJECT = _Rule("an object", lambda value: isinstance(value, dict))
_REQUEST: dict[str, _Rule] = {
    "id": _Rule("text", lambda value: type(value) in (str, int)),
    "token_ids": _counts(0, _MAX_COUNT),
    "emitted": _counts(1, _MAX_EMITTED),
    "finish_reason": _Rule(
        f"one of {', '.join(get_args(FinishReason))}", lambda value: value in get_args(FinishReason)
    ),
}
_REQUEST_DETAILS = {
    **dict.fromkeys(("nonfinite_drafts", "prompt_tokens", "checked_drafts", "plain_steps", "answer_tokens"), _COUNT),
    **dict.fromkeys(("category", "prompt_hash", "prompt", "text", "marks", "wave", "parts"), _TEXT),
    "resolution": _Rule(f"one of {', '.join(get_args(Resolution))}", lambda value: value in get_args(Resolution)),
}


def _fields(
    entry: Any, where: str, needed: dict[str, _Rule], optional: dict[str, _Rule] | None = None
) -> dict[str, Any]:
    """Returns the checked values. Other keys are ignored, so that a later release can add some within a version."""
    if not isinstance(entry, dict):
        raise ValueError(f"{where}expected an object, not {entry!r:.60}")
    values = {}
    for key, (expects, fits) in (needed | (optional or {})).items():
        if entry.get(key) is not None:
            if not fits(entry[key]):
                raise ValueError(f"{where}{key} must be {expects}, not {entry[key]!r:.60}")
            values[key] = entry[key]
        elif key in needed:
            raise ValueError(f"{where}{key} is missing")
    return values


def _run(content: dict[str, Any]) -> Run:
    needed = {"settings": _OBJECT, "requests": _Rule("a list", lambda value: isinstance(value, list))}
    top = _fields(content, "", needed, {"seconds": _SECONDS, "speedup": _OBJECT})
    sizes = {"block_size": _Rule("a block size", lambda value: type(value) is int and 1 <= value <= _MAX_EMITTED)}
    _fields(
        top["settings"],
        "settings: ",
        {},
        sizes | dict.fromkeys(("model", "draft", "sampling", "prompts", "server"), _OBJECT),
    )
    requests: dict[str, RequestResult] = {}
    for number, entry in enumerate(top["requests"], 1):
        request = read_request(entry, f"request {number}: ")
        if request.id in requests:
            raise ValueError(f"request {number}: the id {request.id!r:.60} occurs twice")
        requests[request.id] = request
    speedup = _speedup(top["speedup"]) if "speedup" in top else None
    return Run(top["settings"], list(requests.values()), top.get("seconds"), speedup)


def _speedup(entry: dict[str, Any]) -> Speedup:
    values = _fields(entry, "speedup: ", {"plain_tokens": _COUNT, "plain_seconds": _SECONDS, "differences": _OBJECT})
    counts = dict.fromkeys(("position", "token", "expected"), _COUNT)
    values["differences"] = {
        name: Difference(**_fields(found, "speedup: ", counts, {"margin": _NUMBER}))
        for name, found in values["differences"].items()
    }
    return Speedup(**values)
