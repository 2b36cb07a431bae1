"""Tests whether a run's answers are sound. A broken target can raise acceptance, since garbage is easy to draft.

`docs/gate.md` gives the rules and their reasons.
"""

import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from dflash.eval.run import RequestResult, shared_length

Tokens = Sequence[Hashable]
Pairs = Sequence[tuple[RequestResult, RequestResult]]

_FALSE_ALARM_RATE = 0.001
_NGRAM = 4
_PIECE = re.compile(r" ?[A-Za-z]{1,8}| ?\S|\s")
_ONE_TOKEN_LENGTH, _ONE_TOKEN_SHARE = 12, 0.95
_LOOP_LENGTH, _LOOP_FRESH_SHARE = 32, 0.5
_CUT_LENGTH, _CUT_SHARE = 8, 1 / 4
_OPENING = 2  # prefill's token, and the first that a decode step gives


@dataclass(frozen=True)
class Rounding:
    """The most that another rounding of the same target is taken to change."""

    tokens: float
    """The share of tokens at which two texts part, given that they agreed so far."""
    openings: float
    """The share of answers that part within their first two tokens."""


SAME_PRECISION, OTHER_PRECISION = Rounding(1 / 16, 1 / 4), Rounding(1 / 3, 2 / 3)


def tokens_of(request: RequestResult) -> Tokens:
    return request.token_ids if request.answer_tokens is None else _pieces(request)


def tokens_of_both(base: RequestResult, new: RequestResult) -> tuple[Tokens, Tokens]:
    """Returns two answers as token ids, or both as pieces of their text if a server gave no ids for either."""
    if base.answer_tokens is None and new.answer_tokens is None:
        return base.token_ids, new.token_ids
    return _pieces(base), _pieces(new)


def same_text(base: RequestResult, new: RequestResult) -> bool:
    before, after = tokens_of_both(base, new)
    return before == after


def is_one_token(tokens: Tokens) -> bool:
    """Tells whether an answer is one token over and over. The first one comes from prefill, and may be sound."""
    if len(tokens) < _ONE_TOKEN_LENGTH:
        return False
    return max(Counter(tokens[1:]).values()) >= _ONE_TOKEN_SHARE * (len(tokens) - 1)


def fresh_share(tokens: Tokens) -> float:
    """Returns the share of a text's n-grams that do not repeat an earlier one."""
    grams = list(zip(*(tokens[start:] for start in range(_NGRAM)), strict=False))
    return len(set(grams)) / len(grams) if grams else 1.0


def degenerated(pairs: Pairs) -> list[str]:
    """Returns the ids of the new answers that have degenerated where the baseline's had not.

    Rounding sends a sound answer into a loop now and then, and as often out of one. So loops count only if far more
    began than ended.
    """
    stuck, began, ended = [], [], 0
    for base, new in pairs:
        before, after = tokens_of_both(base, new)
        if before == after:
            continue
        was_loop, is_loop = _is_loop(before), _is_loop(after)
        if (is_one_token(after) and not was_loop) or _sticks_where_it_parts(before, after):
            stuck.append(new.id)
        elif is_loop and not was_loop:
            began.append(new.id)
        elif was_loop and not is_loop:
            ended += 1
    return stuck + began if _is_above(1 / 2, len(began), len(began) + ended) else stuck


def cut_short(pairs: Pairs) -> list[str]:
    """Returns the ids of the new answers that end far sooner than the baseline's, if far more do so than later.

    Such an answer has few steps or none, so no rule on acceptance sees it.
    """

    def is_cut(whole: RequestResult, other: RequestResult) -> bool:
        return whole.token_count >= _CUT_LENGTH and other.token_count <= _CUT_SHARE * whole.token_count

    shrank = [(base, new) for base, new in pairs if is_cut(base, new)]
    grew = [(base, new) for base, new in pairs if is_cut(new, base)]
    fewer, more = (len({base.prompt_hash or base.id for base, _ in own}) for own in (shrank, grew))
    return [new.id for _, new in shrank] if _is_above(1 / 2, fewer, fewer + more) else []


def divergence(pairs: Pairs, rounding: Rounding) -> str | None:
    """Says how the texts part from the baseline's, if that is far sooner than rounding explains."""
    shared: dict[Hashable, tuple[int, bool]] = {}
    for base, new in pairs:
        before, after = tokens_of_both(base, new)
        length = shared_length(before, after)
        # The copies of one prompt meet the same near-tie, so they count once.
        shared[base.prompt_hash or base.id, length] = length, before != after
    parted = [length for length, differs in shared.values() if differs]
    compared = sum(length for length, _ in shared.values()) + len(parted)
    if _is_above(rounding.tokens, len(parted), compared):
        return f"they part once in {compared / len(parted):.1f} tokens"
    at_once = sum(length < _OPENING for length in parted)
    if _is_above(rounding.openings, at_once, len(shared)):
        return f"{at_once} part within their first {_OPENING} tokens"
    return None


def _pieces(request: RequestResult) -> list[str]:
    """Cuts a text about as a tokenizer would. Servers trim its ends, and leave special tokens out of it."""
    return _PIECE.findall(request.text.strip()) or [""] * request.token_count


def _is_loop(tokens: Tokens) -> bool:
    return is_one_token(tokens) or (len(tokens) >= _LOOP_LENGTH and fresh_share(tokens) < _LOOP_FRESH_SHARE)


def _sticks_where_it_parts(before: Tokens, after: Tokens) -> bool:
    """Tells whether all the rest is one token that the baseline never wrote, as after a NaN in the KV cache."""
    rest = after[shared_length(before, after) :]
    return len(rest) >= _LOOP_LENGTH and len(set(rest)) == 1 and rest[0] not in before


def _is_above(rate: float, hits: int, trials: int) -> bool:
    """Tests whether `hits` in `trials` are too many for `rate`, by the Chernoff bound on the binomial's tail."""
    if hits <= rate * trials:
        return False
    misses = trials - hits
    surprise = hits * math.log(hits / (rate * trials))
    if misses:
        surprise += misses * math.log(misses / ((1 - rate) * trials))
    return surprise > -math.log(_FALSE_ALARM_RATE)
