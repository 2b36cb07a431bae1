"""A request's text as it grows: whole characters only, and nothing that a stop string may yet take back."""

from collections.abc import Callable, Sequence

_BROKEN = "\ufffd"  # what a decoder gives for the first bytes of a character


class TextStream:
    def __init__(self, decode: Callable[[Sequence[int]], str], stops: Sequence[str]) -> None:
        self._decode, self._stops = decode, stops
        self._longest = max(map(len, stops), default=1)
        # A token's text can depend on the token before it, so new tokens are decoded after some settled ones.
        self._window: list[int] = []
        self._settled_ids = 0
        self._settled_chars = 0  # of the window's text
        self._text = ""
        self._tail = ""  # the text of the tokens that are not settled, because they end inside a character
        self._taken = 0
        self.stopped = False

    def push(self, tokens: Sequence[int]) -> None:
        """Adds tokens. If a stop string is then complete, the text is cut before it and `stopped` is set."""
        searched = max(0, len(self._text) - self._longest + 1)
        self._window += tokens
        decoded = self._decode(self._window)
        self._tail = decoded[self._settled_chars :]
        if self._tail and not self._tail.endswith(_BROKEN):
            self._text, self._tail = self._text + self._tail, ""
            del self._window[: self._settled_ids]
            self._settled_ids, self._settled_chars = len(self._window), len(self._decode(self._window))
        whole = self._whole()
        hits = [at for stop in self._stops if (at := whole.find(stop, searched)) >= 0]
        if hits:
            self._text, self._tail, self.stopped = whole[: min(hits)], "", True

    def _whole(self) -> str:
        return self._text + self._tail.rstrip(_BROKEN)

    def take(self, final: bool) -> str:
        """The text that no earlier call gave. Unless `final`, what could begin a stop string is held back."""
        text = self.text if final else self._text
        end = len(text)
        if not final:
            starts = range(max(self._taken, end - self._longest + 1), end)
            end = next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), end)
        piece, self._taken = text[self._taken : end], max(end, self._taken)
        return piece

    @property
    def text(self) -> str:
        return self._text + self._tail
