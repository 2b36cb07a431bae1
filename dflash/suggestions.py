"""Finds the name that a user meant: the same words with a slip of the keys, or another engine's name for the thing.

Plain similarity will not do. `min_tokens` is close to `max_tokens`, and `top_k` to `top_p`.
"""

import re
from collections.abc import Collection

# Words that a name can gain or lose and still mean the same.
_FILLERS = {"enable", "use", "num", "new", "size", "id", "ids", "name", "path", "file", "dir", "random", "sampling"}
_SAME_WORD = {"disable": "no", "without": "no", "repeat": "repetition", "sequences": "", "strings": ""}
_SAME_NAME = {
    "max_model_len": "max_seq_len",
    "context_length": "max_seq_len",
    "ctx_size": "max_seq_len",
    "max_num_seqs": "max_batch",
    "batch_size": "max_batch",
    "max_num_batched_tokens": "max_prefill_tokens",
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "num_predict": "max_tokens",
    "draft_model": "draft",
    "speculative_model": "draft",
    "target": "model",
    **dict.fromkeys(("lora", "lora_path", "lora_adapter", "lora_modules", "peft_model"), "adapter"),
    "torch_dtype": "dtype",
    "tp": "tensor_parallel",
    "system_prompt": "system",
}
_SHORTEST_ABBREVIATION = 3
_LONG_WORD = 8  # letters; such a word may hold two slips


def meant(name: str, known: Collection[str]) -> str | None:
    """Returns the one of `known` that means what `name` does, if there is one. Flags keep their dashes."""
    typed = _words(name)
    readings = [typed, _words(_SAME_NAME.get("_".join(typed), name))]
    tests = _are_the_same, _mean_the_same
    found = (other for test in tests for other in sorted(known) for words in readings if test(words, _words(other)))
    return next(found, None)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def _are_the_same(typed: list[str], known: list[str]) -> bool:
    return "".join(typed) == "".join(known)


def _mean_the_same(typed: list[str], known: list[str]) -> bool:
    return any(
        one and len(one) == len(other) and all(map(_is_the_word, one, other))
        for one, other in ((typed, known), (_essential(typed), _essential(known)))
    )


def _essential(words: list[str]) -> list[str]:
    return [same for word in words if word not in _FILLERS and (same := _SAME_WORD.get(word, word))]


def _is_the_word(typed: str, known: str) -> bool:
    shorter, longer = sorted((typed, known), key=len)
    if typed == known or (len(shorter) >= _SHORTEST_ABBREVIATION and longer.startswith(shorter)):
        return True
    if len(known) < 3 or typed[0] != known[0]:  # such a slip is all that tells `k` from `p`, or `async` from `sync`
        return False
    return _is_within(typed, known, slips=2 if len(known) >= _LONG_WORD else 1)


def _is_within(one: str, other: str, slips: int) -> bool:
    """A slip adds, drops or changes a letter, or swaps two."""
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    if one == other or not slips:
        return one == other
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[1::-1] == other[:2]:
        rests.append((one[2:], other[2:]))
    return any(_is_within(*rest, slips - 1) for rest in rests)
