"""The incremental detokenizer. It gives whole characters only, and nothing that a stop string may yet take back."""

import codecs
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from dflash.models.token_bytes import TokenBytes

_LONGEST_CHARACTER = 4  # bytes
_STAND_INS = range(0xD800, 0xE000)  # surrogates, which no decoded text holds


class TextState(NamedTuple):
    """Where the detokenizer stands in one answer. It never changes, so a caller can go back to an earlier one."""

    undecoded: bytes = b""  # the first bytes of a character
    held: str = ""  # text that could be the start of a stop string
    is_first: bool = False  # no token of prompt or answer has had any text yet
    stopped: bool = False
    unsearched: int = 0  # the tokens still to come before stop strings count


class Detokenizer:
    """Turns one answer into the text that continues its prompt. Each token costs the same, whatever came before."""

    def __init__(
        self, spelling: "TokenBytes", prompt: Sequence[int], stops: Sequence[str] = (), min_tokens: int = 0
    ) -> None:
        """Stop strings are sought in the text after the first `min_tokens`."""
        self._spelling = spelling
        # A special token has no text. One that a stop string names gets a stand-in character while stops are sought.
        named = {token: None for stop in stops for token, text in spelling.special.items() if text in stop}
        self._stand_ins = dict(zip(named, map(chr, _STAND_INS), strict=False))
        self._without_stand_ins = dict.fromkeys(map(ord, self._stand_ins.values()))
        self._stops = {*stops, *map(self._with_stand_ins, stops)}
        self._longest = max(map(len, stops), default=0)
        ending = b"".join(map(spelling.in_text, prompt[-_LONGEST_CHARACTER:]))
        is_first, unsearched = not spelling.any_has_text(prompt), min_tokens if stops else 0
        self.start = TextState(_decode(ending, final=False)[1], is_first=is_first, unsearched=unsearched)

    def _with_stand_ins(self, stop: str) -> str:
        for token, stand_in in self._stand_ins.items():
            stop = stop.replace(self._spelling.special[token], stand_in)
        return stop

    def push(self, state: TextState, tokens: Sequence[int], final: bool = False) -> tuple[TextState, str]:
        """Returns the state after `tokens`, and the text that is now certain. With `final`, nothing is held back."""
        if state.stopped:
            return state, ""
        if not self._stops and not state.is_first:
            whole, rest = _decode(state.undecoded + self._spelling.joined(tokens), final)
            return state if rest == state.undecoded else TextState(rest), whole
        if state.unsearched:
            return self._push_unsearched(state, tokens, final)
        text, undecoded, is_first = [state.held], [state.undecoded], state.is_first
        for token in tokens:
            if token in self._stand_ins:
                whole, rest = _decode(b"".join(undecoded), final=self._stand_ins[token] in self._stops)
                text += whole, self._stand_ins[token]
                undecoded = [rest]
            else:
                undecoded.append(self._spelling.in_text(token, is_first))
                is_first = is_first and not self._spelling.in_text(token)
        whole, rest = _decode(b"".join(undecoded), final)
        new = "".join(text) + whole
        hits = [at for stop in self._stops if (at := new.find(stop)) >= 0]
        end = min(hits) if hits else len(new) if final else self._first_possible_stop(new)
        certain = new[:end].translate(self._without_stand_ins) if self._stand_ins else new[:end]
        return TextState(rest, new[end:], is_first, bool(hits)), certain

    def _push_unsearched(self, state: TextState, tokens: Sequence[int], final: bool) -> tuple[TextState, str]:
        early, late = tokens[: state.unsearched], tokens[state.unsearched :]
        spelled, is_first = [state.undecoded], state.is_first
        for token in early:
            spelled.append(self._spelling.in_text(token, is_first))
            is_first = is_first and not self._spelling.in_text(token)
        whole, rest = _decode(b"".join(spelled), final and not late)
        state = TextState(rest, is_first=is_first, unsearched=state.unsearched - len(early))
        state, searched = self.push(state, late, final) if late else (state, "")
        return state, whole + searched

    def _first_possible_stop(self, text: str) -> int:
        starts = range(max(0, len(text) - self._longest + 1), len(text))
        return next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))


def _decode(data: bytes, final: bool) -> tuple[str, bytes]:
    """Returns the text, and the bytes of a last character that is not complete yet."""
    text, used = codecs.utf_8_decode(data, "replace", final)
    return text, data[used:]
