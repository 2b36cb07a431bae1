"""The rule for a field that a request body does not declare, and the wording of the errors for one that it does."""

import logging
import threading
from collections.abc import Collection
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, ValidationInfo, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from dflash.serve.errors import ApiError
from dflash.suggestions import meant

logger = logging.getLogger("dflash")

_MAX_LOGGED = 256  # names, so that a client cannot fill the log
_EXPECTED = {
    "bool_type": "true or false",
    "int_type": "a whole number",
    "string_type": "text",
    "string_unicode": "valid Unicode",
    "list_type": "a list",
    "too_short": "a list that is not empty",
    "dict_type": "a JSON object",
    "model_type": "a JSON object",
}


class UnknownFields:
    """Logs each field that the server passes over, the first time that it comes."""

    def __init__(self) -> None:
        self._logged: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def note(self, name: str, where: str, known: Collection[str]) -> None:
        name = name[:80]
        with self._lock:
            if (name, where) in self._logged or len(self._logged) == _MAX_LOGGED:
                return
            self._logged.add((name, where))
        hint = f"; did you mean {other!r}?" if (other := meant(name, known)) else ""
        logger.warning(f"warning: {where} has the unknown field {name!r}, which is passed over from now on{hint}")


class Body(BaseModel):
    """A JSON object in a request. A null is the same as no entry."""

    model_config = ConfigDict(strict=True, extra="allow", protected_namespaces=())

    what: ClassVar[str] = "a request"
    kept: ClassVar[Collection[str]] = ()  # undeclared fields that stay, in `model_extra`
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {}  # unsupported fields, with the values that ask for nothing

    @classmethod
    def read(cls, value: Any, unknown: UnknownFields) -> Self:
        try:
            return cls.model_validate(value, context=unknown)
        except ValidationError as error:
            raise _refusal(error.errors(include_url=False)[0]) from None

    @model_validator(mode="before")
    @classmethod
    def _known_entries(cls, value: Any, info: ValidationInfo) -> Any:
        if not isinstance(value, dict):
            return value
        entries, declared = {}, cls.model_fields
        for key, entry in value.items():
            if entry is None:
                continue
            if key in declared or key in cls.kept:
                entries[key] = entry
            elif key not in cls.refused:
                assert info.context is not None
                info.context.note(key, cls.what, [*declared, *cls.kept])
            elif entry not in cls.refused[key]:
                raise unsupported(key)
        return entries


def unsupported(field: str, detail: str = "") -> PydanticCustomError:
    return PydanticCustomError("unsupported_parameter", "is not supported{detail}", {"field": field, "detail": detail})


def invalid(field: str, problem: str) -> PydanticCustomError:
    """The `problem` goes on from the field's name. An empty `field` stands for the value that is being checked."""
    return PydanticCustomError("invalid", "{problem}", {"field": field, "problem": problem})


def _refusal(error: ErrorDetails) -> ApiError:
    kind, context = error["type"], error.get("ctx", {})
    path = (*error["loc"], context.get("field", ""))
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).strip(".")
    if kind == "missing":
        problem = "is missing"
    elif kind in _EXPECTED or kind == "literal_error":
        problem = f"must be {_EXPECTED.get(kind) or context['expected']}, not {error['input']!r:.80}"
    else:
        problem = error["msg"]
    code = kind if kind == "unsupported_parameter" else None
    return ApiError(f"{param or 'the body'} {problem}", param or None, code=code)
