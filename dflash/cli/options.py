"""The flags that commands share, derived from the declarations of the engine's and the sampler's options."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from types import UnionType
from typing import Any, get_args, get_origin

from dflash import checks
from dflash.cli.command import Given
from dflash.cli.flags import INTEGER, NAME_OR_PATH, NUMBER, SWITCH, TEXT, Flag, cache_key
from dflash.config import EngineOptions, KvCacheConfig
from dflash.request import SamplingParams

_KINDS = {int: INTEGER, float: NUMBER, bool: SWITCH, str: TEXT}


def _flags_of(options: type) -> Iterator[Flag]:
    for option in fields(options):
        declared = checks.declaration(option)
        if declared.help is None:
            continue
        value: Any = get_args(option.type)[0] if isinstance(option.type, UnionType) else option.type
        value = str if get_origin(value) is Mapping else value  # as JSON
        many = get_origin(value) is Sequence
        kind = NAME_OR_PATH if declared.is_location else _KINDS[get_args(value)[0] if many else value]
        yield Flag(option.name, kind, declared.help, many, declared.none_help)


_CACHE_FLAGS = [replace(flag, key=cache_key(flag.key)) for flag in _flags_of(KvCacheConfig)]
ENGINE_FLAGS = (*_flags_of(EngineOptions), *_CACHE_FLAGS)
SAMPLING_FLAGS = tuple(_flags_of(SamplingParams))


def fields_of(options: type, given: Given) -> dict[str, Any]:
    """Returns the part of `given` that the dataclass `options` takes."""
    return {option.name: given[option.name] for option in fields(options) if option.name in given}


def engine_options(given: Given, **defaults: Any) -> EngineOptions:
    """`defaults` are the command's own, where they differ from the engine's."""
    keys = {option.name: cache_key(option.name) for option in fields(KvCacheConfig)}
    cache = KvCacheConfig(**{name: given[key] for name, key in keys.items() if key in given})
    return EngineOptions(**fields_of(EngineOptions, defaults | given), kv_cache=cache)


def sampling_params(given: Given) -> SamplingParams:
    return SamplingParams(**fields_of(SamplingParams, given))
