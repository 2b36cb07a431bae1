"""One prompt, whatever it was read from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PromptRecord:
    id: str
    """Unique in its set: the source's own id, else the record's number, from 1."""
    messages: tuple[dict[str, str], ...]
    """Each has a `role` and a `content`. The last is the user message to answer."""
    follow_ups: tuple[str, ...] = ()
    """Later user turns, each asked after the model's own answer."""
    category: str | None = None
