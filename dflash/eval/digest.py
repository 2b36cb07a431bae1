"""The hash that run files store. It needs no model code, so a remote run can use it."""

import hashlib
import json
from typing import Any


def digest(value: Any) -> str:
    """Hashes anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
