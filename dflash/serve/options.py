"""The server's options, frozen and validated."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dflash import checks
from dflash.errors import OptionError

KEY_VARIABLE = "DFLASH_API_KEY"


@dataclass(frozen=True)
class ServeOptions:
    served_model_name: str
    host: str = "127.0.0.1"
    port: int = 8000
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 256
    max_body_bytes: int = 4 * 2**20
    drain_seconds: float = 25.0
    thinking: bool | None = None
    parse_reasoning: bool = False
    allow_origin: Sequence[str] = ()
    log_traffic: Path | None = None

    def __post_init__(self) -> None:
        checks.integer("port", self.port, 0, 65535)
        checks.integer("max_queue", self.max_queue, 0)
        checks.integer("max_body_bytes", self.max_body_bytes, 1)
        checks.number("drain_seconds", self.drain_seconds, 0, 86400)
        for name in ("served_model_name", "host"):
            if not getattr(self, name).strip():
                raise OptionError(f"{name} is empty")
        for origin in self.allow_origin:
            if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/\s*,A-Z]+", origin):  # browsers send exactly this form
                raise OptionError(f"allow_origin must be * or like https://example.com:8080, not {origin!r:.80}")
        # An unset variable in a script must not open the server to all.
        if self.api_key is not None and not re.fullmatch(r"[!-~]+", self.api_key):
            fault = (
                "must be printable ASCII with no spaces" if self.api_key else "is empty; give a key, or leave it out"
            )
            raise OptionError(f"the key (--api-key or {KEY_VARIABLE}) {fault}")
