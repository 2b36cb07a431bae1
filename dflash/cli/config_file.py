"""Reads `--config FILE.yaml`. YAML gives the structure only: each flag parses its own text, so `007` stays text."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from dflash import checks
from dflash.cli.flags import Flag, cache_key
from dflash.errors import OptionError

MAX_BYTES = 2**20
_SECTION = "kv_cache"  # its keys may be nested, as in `Engine(kv_cache=...)`


def read_config(path: Path, flags: Sequence[Flag]) -> dict[str, Any]:
    known = {flag.key: flag for flag in flags}
    values, seen = {}, set()
    for key_node, node in _entries(_document(path), path):
        where = f"{path}, line {key_node.start_mark.line + 1}"
        key = str(key_node.value)
        try:
            checks.known_keys("key", [key], known)
        except OptionError as error:
            raise OptionError(f"{where}: {error}") from None
        if key in seen:
            raise OptionError(f"{where}: {key} is given twice")
        seen.add(key)
        flag = known[key]
        if _is_null(node) and not node.value:  # a template's unset variable must not switch a setting off
            raise OptionError(f"{where}: {key} has no value; give one, write null, or remove the line")
        if not _is_null(node):
            values[key] = flag.parse(_texts(node, flag, where), f"{where}: {key}", path.parent)
        elif flag.none_help:
            values[key] = None
    return values


def _document(path: Path) -> yaml.Node | None:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise OptionError(f"the config file {path} cannot be read: {error.strerror}") from None
    if len(content) > MAX_BYTES:
        raise OptionError(f"the config file {path} is larger than {MAX_BYTES:,} bytes")
    if not content.strip():
        raise OptionError(f"the config file {path} is empty")
    try:
        return yaml.compose(content, yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        raise OptionError(f"{path} must be UTF-8 or UTF-16 text: {error.reason} at byte {error.position}") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        cause = ", ".join(filter(None, (error.context, error.problem)))
        if "\u00a0".encode() in content:
            cause += "; the file holds a no-break space, which YAML does not take for a space"
        raise OptionError(f"{path}{line}: this is not valid YAML: {cause}") from None
    except RecursionError:
        raise OptionError(f"{path} is nested too deeply") from None


def _entries(node: yaml.Node | None, path: Path, top: bool = True) -> Iterator[tuple[yaml.Node, yaml.Node]]:
    if node is None or _is_null(node):
        return
    if not isinstance(node, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in node.value):
        raise OptionError(f"{path}, line {node.start_mark.line + 1}: expected lines of the form `key: value`")
    for key, value in node.value:
        if top and key.value == _SECTION:
            for inner, own in _entries(value, path, top=False):
                inner.value = cache_key(inner.value)
                yield inner, own
        else:
            yield key, value


def _is_null(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def _texts(node: yaml.Node, flag: Flag, where: str) -> list[str]:
    nodes = node.value if flag.many and isinstance(node, yaml.SequenceNode) else [node]
    if not all(isinstance(item, yaml.ScalarNode) and not _is_null(item) for item in nodes):
        or_a_list = ", or a list of such" if flag.many else ""
        raise OptionError(f"{where}: {flag.key} must be {flag.kind.expects}{or_a_list}")
    return [item.value for item in nodes]
