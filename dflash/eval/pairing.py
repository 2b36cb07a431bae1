"""Checks that two runs can be compared, and pairs their requests by prompt."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import asdict
from typing import Any

from dflash.errors import DFlashError
from dflash.eval.run import RequestResult, Run, setting
from dflash.request import SamplingParams

_TARGET, _QUANTIZATION = "the target model's hash", "quantization"
_MUST_AGREE = {
    "template": "template (the chat template, or raw)",
    "thinking": "thinking (the template's thinking mode)",
    "special_tokens_as_text": "special_tokens_as_text (a prompt spells one, and trust_special_tokens is off)",
    "block_size": "block_size",
    "speculation": "speculation",
    "tree_size": "tree_size",
    "max_tokens": "max_tokens",
    "max_seq_len": "max_seq_len (where it can cut an answer)",
}


class ComparisonError(DFlashError):
    """Two runs do not measure the same thing, or one of them is partial."""


def pair_requests(base: Run, new: Run, across_precision: bool = False) -> list[tuple[RequestResult, RequestResult]]:
    require_same_settings(base.settings, new.settings, across_precision)
    before, after = ({request.id: request for request in run.requests} for run in (base, new))
    hashes = [{name: request.prompt_hash for name, request in requests.items()} for requests in (before, after)]
    partners = pair_ids(*hashes)
    unhashed = any(None in of_run.values() for of_run in hashes)
    if unhashed and _hash(base.settings, "prompts") != _hash(new.settings, "prompts"):
        raise _refusal("the prompts differ in content")
    pairs = [(before[old], after[name]) for old, name in partners.items()]
    if base.is_remote or new.is_remote or base.setting("template") != new.setting("template"):
        _require_same_lengths(pairs)
    if base.is_remote or new.is_remote:
        _require_same_room(pairs)
    return pairs


def require_same_settings(base: Mapping[str, Any], new: Mapping[str, Any], across_precision: bool = False) -> None:
    before, after = _settings_to_match(base), _settings_to_match(new)
    for field in _unknowable(base, new, across_precision):
        del before[field], after[field]
    differing = [
        f"{field} is {before.get(field)!r:.80} in the baseline and {after.get(field)!r:.80} in the new run"
        for field in before | after
        if before.get(field) != after.get(field)
    ]
    if any(before.get(field) != after.get(field) for field in (_TARGET, _QUANTIZATION)):
        differing.append("if one target is a quantised form of the other, pass --across-precision")
    if differing:
        raise _refusal("; ".join(differing))


def pair_ids(base: Mapping[str, str | None], new: Mapping[str, str | None]) -> dict[str, str]:
    """Maps each of the baseline's ids to the new run's, given each run's content hashes by id."""
    changed = [name for name, content in base.items() if content and new.get(name) not in (None, content)]
    if base.keys() == new.keys() and not changed:
        return {name: name for name in base}
    if None not in base.values() and Counter(base.values()) == Counter(new.values()):
        # A file without ids numbers its prompts, so another order gives the same prompts other ids.
        return dict(zip(_by_content(base), _by_content(new), strict=True))
    problems = [
        f"{what} {_first_few(names)}"
        for what, names in (
            ("the new run lacks", [name for name in base if name not in new]),
            ("the baseline lacks", [name for name in new if name not in base]),
            ("the content differs in", changed),
        )
        if names
    ]
    raise _refusal(f"the prompts differ: {'; '.join(problems)}")


def _unknowable(base: Mapping[str, Any], new: Mapping[str, Any], across_precision: bool) -> list[str]:
    """Lists the settings that need not agree: those that a server does not show, or that quantising changes."""
    remote, keys = any(settings.get("server") is not None for settings in (base, new)), []
    if not (remote or across_precision):
        return []
    if base.get("template") and new.get("template"):  # the prompts' lengths stand in for its hash
        keys.append("template")
    if remote:
        keys += ["special_tokens_as_text", "speculation", "tree_size"]
        if not (base.get("block_size") and new.get("block_size")):
            keys.append("block_size")
    return [_TARGET, _QUANTIZATION, *(_MUST_AGREE[key] for key in keys)]


def _require_same_lengths(pairs: list[tuple[RequestResult, RequestResult]]) -> None:
    for old, new in pairs:
        is_later_turn = "#" in new.id  # its length follows the answers before it
        if old.prompt_tokens and new.prompt_tokens not in (0, old.prompt_tokens) and not is_later_turn:
            raise _refusal(
                f"the template or the tokenizer differs: prompt {new.id!r:.60} has {old.prompt_tokens} tokens in the "
                f"baseline and {new.prompt_tokens} in the new run"
            )


def _require_same_room(pairs: list[tuple[RequestResult, RequestResult]]) -> None:
    """A server does not show its limit on the context. With one `max_tokens`, only that can cut one answer sooner."""
    for pair in pairs:
        shorter, longer = sorted(pair, key=lambda request: request.token_count)
        is_later_turn = "#" in shorter.id  # its room follows the answers before it
        if shorter.finish_reason == "length" and shorter.token_count < longer.token_count and not is_later_turn:
            raise _refusal(
                f"a limit cut the answer to prompt {shorter.id!r:.60} after {shorter.token_count} tokens in one run, "
                f"and it has {longer.token_count} in the other; give the server more context, or lower max_tokens"
            )


def _by_content(hashes: Mapping[str, str | None]) -> list[str]:
    return sorted(hashes, key=lambda name: (hashes[name], name))


def _settings_to_match(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that must agree. A sampling option that a file lacks is newer, and had its default."""
    sampling = asdict(SamplingParams()) | (settings.get("sampling") or {})
    del sampling["logprobs"], sampling["prompt_logprobs"]  # they change no token
    return {
        _TARGET: _hash(settings, "model"),
        _QUANTIZATION: setting(settings, "options", "quantization"),
        **{label: settings.get(key) for key, label in _MUST_AGREE.items()},
        **{f"the sampling option {key}": list(v) if isinstance(v, tuple) else v for key, v in sampling.items()},
    }


def _hash(settings: Mapping[str, Any], key: str) -> Any:
    return (settings.get(key) or {}).get("hash")


def _first_few(names: Collection[str]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in list(names)[:3])
    return f"{shown} and {len(names) - 3} more" if len(names) > 3 else shown


def _refusal(cause: str) -> ComparisonError:
    return ComparisonError(f"the runs cannot be compared: {cause}")
