"""Declares options, and checks their values. A check returns a plain Python value or raises `OptionError`."""

import math
import numbers
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import Field, dataclass, field, fields
from typing import Any

from dflash.errors import OptionError
from dflash.suggestions import meant

_WORDS_FOR_NONE = ("none", "null", "nil", "no", "off", "false", "disabled", "plain")


@dataclass(frozen=True)
class Declaration:
    """What an option has beside its name, its type and its default. Its flag and its config key follow from these."""

    check: Callable[[str, Any], Any]
    help: str | None  # None for an option that has no flag
    is_location: bool  # a hub id or a folder
    none_help: str | None  # if set, `--no-...` gives the value None


def option(
    default: Any,
    help: str | None,
    check: Callable[..., Any],
    *limits: Any,
    is_location: bool = False,
    none_help: str | None = None,
    **keywords: Any,
) -> Any:
    """Declares a field of a dataclass, whose value must pass `check(name, value, *limits, **keywords)`.

    None passes too, where it is the default or has a `none_help`. For such a location, so does a word for None.
    """

    def checked(name: str, value: Any) -> Any:
        if value is None and (default is None or none_help):
            return None
        if none_help and is_location and means_none(value):
            return None
        try:
            return check(name, value, *limits, **keywords)
        except OptionError as error:
            if none_help:
                raise OptionError(f"{error}; {advice_for_none(none_help, f'{name}=None')}") from None
            raise

    return field(default=default, metadata={"declaration": Declaration(checked, help, is_location, none_help)})


def means_none(location: Any) -> bool:
    """Tells whether a location is a word such as "none" or "off", and no folder has that name."""
    return isinstance(location, str) and location.lower() in _WORDS_FOR_NONE and not os.path.isdir(location)


def advice_for_none(none_help: str, how: str) -> str:
    return f"or pass {how} ({none_help[0].lower()}{none_help[1:].removesuffix('.')})"


def declaration(declared: Field[Any]) -> Declaration:
    return declared.metadata["declaration"]


def check_options(frozen: Any) -> None:
    """Checks each field of a frozen dataclass that `option` declared, and stores the plain values."""
    store(frozen, **{one.name: declaration(one).check(one.name, getattr(frozen, one.name)) for one in fields(frozen)})


def is_integer(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_positive(value: Any) -> bool:
    """Tells whether the value is a finite number above 0."""
    return is_finite(value) and value > 0


def is_finite(value: Any) -> bool:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and abs(int(value) if is_integer(value) else float(value)) <= 1e300


def integer(name: str, value: Any, low: int, high: int | None = None) -> int:
    if not is_integer(value) or value < low or (high is not None and value > high):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise OptionError(f"{name} must be a whole number {bounds}, not {value!r}")
    return int(value)


def optional_integer(name: str, value: Any, low: int, high: int | None = None) -> int | None:
    return None if value is None else integer(name, value, low, high)


def number(name: str, value: Any, low: float, high: float = math.inf, *, above: bool = False) -> float:
    """Checks for a finite number from `low` to `high`; `above` leaves `low` itself out."""
    if not is_finite(value) or not low <= value <= high or (above and value == low):
        bounds = f"above {low:g}" if above else f"of at least {low:g}"
        if high < math.inf:
            bounds += f" and at most {high:g}"
        raise OptionError(f"{name} must be a finite number {bounds}, not {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise OptionError(f"{name} must be True or False, not {value!r}")
    return value


def choice(name: str, value: Any, allowed: Collection[str]) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise OptionError(f"{name} must be one of {', '.join(allowed)}, not {value!r}")
    return value


def items(name: str, value: Any) -> tuple[Any, ...]:
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable):
        raise OptionError(f"{name} must be a list, not {value!r}")
    return tuple(value)


def known_keys(what: str, given: Iterable[str], known: Collection[str]) -> None:
    for key in given:
        if key not in known:
            if other := meant(key, known):
                raise OptionError(f"unknown {what} {key!r}; did you mean {other!r}?")
            names = ", ".join(sorted(known))
            raise OptionError(f"unknown {what} {key!r}, which is not supported; the known ones are {names}")


def store(frozen: Any, **values: Any) -> None:
    """Puts checked values back into a frozen dataclass."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)
