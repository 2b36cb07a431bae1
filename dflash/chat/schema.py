"""Finds the types that a JSON schema allows for a tool's parameters. It does not validate."""

from collections.abc import Iterator, Mapping
from typing import Any

_TYPE_NAMES = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}
_KNOWN_NAMES = frozenset().union(*_TYPE_NAMES.values())


def json_type(value: Any) -> set[str]:
    """Returns the names of the types that a parsed JSON value has."""
    return _TYPE_NAMES.get(type(value), set())


def parameter_types(schema: Any) -> dict[str, frozenset[str]]:
    """Returns the types of each parameter. There are none for one whose schema allows anything."""
    types: dict[str, frozenset[str]] = {}
    for part in _alternatives(schema, schema):
        if isinstance(properties := part.get("properties"), Mapping):
            for key, own in properties.items():
                names = (name for option in _alternatives(own, schema) for name in _own_types(option))
                types[key] = types.get(key, frozenset()).union(names)
    return types


def _alternatives(schema: Any, root: Any) -> Iterator[Mapping[str, Any]]:
    """Yields a schema and all that it combines or refers to, each once."""
    pending, seen = [schema], set[int]()
    while pending:
        part = pending.pop()
        if isinstance(part, Mapping) and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending.append(_referred(part.get("$ref"), root))
            pending += [option for key in ("anyOf", "oneOf", "allOf") for option in _as_list(part.get(key))]


def _referred(reference: Any, root: Any) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    for key in reference.split("/")[1:]:
        root = root.get(key) if isinstance(root, Mapping) else None
    return root


def _own_types(schema: Mapping[str, Any]) -> set[str]:
    names = {name for name in _as_list(schema.get("type")) if isinstance(name, str)} & _KNOWN_NAMES
    if names:
        return names | {"null"} if schema.get("nullable") is True else names
    values = [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))
    return {name for value in values for name in json_type(value)}


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
