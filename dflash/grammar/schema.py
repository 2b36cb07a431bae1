"""Rewrites a JSON schema into the part of JSON Schema that xgrammar enforces, and refuses what does not fit.

xgrammar passes over a keyword that it does not know, and over all that stands beside `$ref`, `anyOf` or `enum`. An
answer would then look checked without being so.
"""

from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from xgrammar import Grammar

from dflash.chat.schema import json_type
from dflash.errors import OptionError
from dflash.grammar.cost import check_cost, pattern_cost
from dflash.grammar.escapes import needs_json_escape, plain_pattern

MAX_SUBSCHEMAS = 2000
MAX_SCHEMA_DEPTH = 32
MAX_COUNTED_PROPERTIES = 50  # xgrammar writes a rule for each property and each count so far

Schema = dict[str, Any]

_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_LENGTHS = ("minLength", "maxLength")
_KEYWORDS_OF_TYPE = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("unevaluatedProperties", "minProperties", "maxProperties"),
    ),
    "array": ("items", "prefixItems", "unevaluatedItems", "minItems", "maxItems"),
    "string": ("pattern", "format", *_LENGTHS),
    "number": (*_BOUNDS, "multipleOf"),
}
_ENFORCED = {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}.union(*_KEYWORDS_OF_TYPE.values())
_NOT_ENFORCED = (
    *("not", "if", "contains", "uniqueItems", "additionalItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef"),
)
_HOLDS_ONE = ("items", "unevaluatedItems", "additionalProperties", "unevaluatedProperties", "propertyNames")
_HOLDS_NAMED = ("properties", "patternProperties")
_TIGHTER = {
    **dict.fromkeys(("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties"), min),
}


class EnforceableSchema:
    """`root` has no `allOf` or `oneOf`, and nothing beside a `$ref`, an `anyOf` or an `enum`.

    Unless it is `strict`, what cannot be enforced is dropped, and the schema allows more than it did.
    """

    def __init__(self, schema: Any, strict: bool) -> None:
        self._source, self._strict = schema, strict
        self._names: dict[str, str] = {}  # by the reference as it was given
        self._definitions: dict[str, Schema | bool] = {}
        self._count = 0
        self._pattern_costs: dict[str, int] = {}
        self.root = self._rewrite(schema, "#", 0)
        while unwritten := [(source, name) for source, name in self._names.items() if name not in self._definitions]:
            for reference, name in unwritten:
                self._definitions[name] = self._rewrite(self._referred(reference), reference, 0)
        if not self.alternatives(self.root):
            raise OptionError("it allows no value")

    def standalone(self, part: Schema | bool) -> Schema | bool:
        """Returns a part of `root` with the definitions that it may refer to."""
        return part | {"$defs": self._definitions} if isinstance(part, dict) and self._definitions else part

    def alternatives(self, part: Schema | bool) -> list[Schema]:
        """Lists the schemas of which a value must fit one, past every `$ref` and `anyOf`."""
        found: list[Schema] = []
        pending, seen = [part], set[str]()
        while pending:
            part = pending.pop()
            if not isinstance(part, dict):
                found += [{}] if part else []
            elif "anyOf" in part:
                pending += part["anyOf"]
            elif "$ref" not in part:
                found.append(part)
            elif part["$ref"] not in seen:
                seen.add(part["$ref"])
                pending.append(self._definitions[part["$ref"].rpartition("/")[2]])
        return found

    def _rewrite(self, given: Any, where: str, depth: int) -> Schema | bool:
        self._spend(where, depth)
        if isinstance(given, bool):
            return given
        schema = self._assertions(given, where)
        if "$ref" in schema and len(schema) == 1:
            self._referred(reference := schema["$ref"])
            return {"$ref": f"#/$defs/{self._names.setdefault(reference, f'd{len(self._names)}')}"}
        if "$ref" in schema or "allOf" in schema:
            parts = [self._referred(schema.pop("$ref"))] if "$ref" in schema else []
            for part in (*parts, *schema.pop("allOf", ())):
                schema = self._both(schema, part, where)
            return self._rewrite(schema, where, depth + 1)
        for keyword in ("anyOf", "oneOf"):
            if keyword in schema:
                branches = [
                    self._both(_without(schema, keyword), branch, where)
                    for branch in schema[keyword]
                    if branch is not False
                ]
                return {
                    "anyOf": [self._rewrite(one, f"{where}/{keyword}/{n}", depth + 1) for n, one in enumerate(branches)]
                }
        if "enum" in schema or "const" in schema:
            return self._values(schema, where)
        return self._with_parts(self._typed(schema, where), where, depth + 1)

    def _assertions(self, given: Any, where: str) -> Schema:
        """Returns a copy without the annotations, such as `title` and `description`."""
        if given is True:
            return {}
        if not isinstance(given, Mapping):
            raise OptionError(f"{where} must be a schema, not {given!r:.80}")
        for keyword in _NOT_ENFORCED:
            if given.get(keyword, False) is not False:
                self.cannot_enforce(keyword, where)
        schema = {keyword: value for keyword, value in given.items() if keyword in _ENFORCED}
        for keyword, value in schema.items():
            if expected := _expected_instead(keyword, value):
                raise OptionError(f"{keyword} at {where} must be {expected}, not {value!r:.80}")
        return schema

    def _both(self, first: Schema, other: Any, where: str) -> Schema:
        """Returns one schema for the values that fit two."""
        second = self._assertions(other, where)
        merged = first | second
        for keyword in (keyword for keyword in first if keyword in second and first[keyword] != second[keyword]):
            mine, theirs = first[keyword], second[keyword]
            if keyword in _TIGHTER:
                merged[keyword] = _TIGHTER[keyword](mine, theirs)
            elif keyword in ("required", "allOf"):
                merged[keyword] = [*mine, *theirs]
            elif keyword == "type" and (common := [name for name in _types(first) if name in _types(second)]):
                merged[keyword] = common
            elif keyword == "properties":
                shared = {key: {"allOf": [mine[key], theirs[key]]} for key in mine if key in theirs}
                merged[keyword] = mine | theirs | shared
            else:
                self.cannot_enforce(f"two values of {keyword}", where)
        for own in (first, second):  # `additionalProperties` covers the properties that only the other one names
            if (
                own.get("additionalProperties", True) is not True
                and merged.get("properties", {}).keys() - own.get("properties", {}).keys()
            ):
                self.cannot_enforce("additionalProperties beside the properties of another schema", where)
        return merged

    def _values(self, schema: Schema, where: str) -> Schema:
        values = [schema["const"]] if "const" in schema else schema["enum"]
        values = [value for value in values if value in schema.get("enum", values)]
        if types := set(_types(schema)):
            values = [value for value in values if json_type(value) & types]
        if not values:
            raise OptionError(f"{where} allows no value")
        for keyword in sorted(schema.keys() - {"type", "enum", "const", "format"}):
            self.cannot_enforce(f"{keyword} beside enum or const", where)
        return {"enum": values}

    def _typed(self, schema: Schema, where: str) -> Schema:
        """Spells out what xgrammar does not infer, and settles the keywords of which it would take only one."""
        if "type" not in schema:
            implied = [name for name, keywords in _KEYWORDS_OF_TYPE.items() if not schema.keys().isdisjoint(keywords)]
            schema |= {"type": implied} if implied else {}
        if len(types := _types(schema)) == 1:
            schema["type"] = types[0]
        if "pattern" in schema and (pattern := self._pattern(schema.pop("pattern"), where)) is not None:
            schema["pattern"] = pattern
        has_length = schema.get("minLength", 0) > 0 or "maxLength" in schema
        if has_length or "pattern" in schema:
            schema.pop("format", None)  # in JSON Schema it asserts nothing, and the others do
        if has_length and "pattern" in schema:
            self.cannot_enforce("a length beside a pattern", where)
        if "array" in types and schema.get("minItems", 0) > len(schema.get("prefixItems", ())):
            schema.setdefault("items", schema.pop("unevaluatedItems", True))  # xgrammar's default is none
        if "object" in types and schema.get("minProperties", 0) > len(schema.get("properties", ())):
            schema.setdefault("additionalProperties", schema.pop("unevaluatedProperties", True))
        if missing := [key for key in schema.get("required", ()) if key not in schema.get("properties", {})]:
            others = schema.get("additionalProperties", True)
            schema["properties"] = schema.get("properties", {}) | dict.fromkeys(missing, others)
        if len(schema.get("properties", ())) > MAX_COUNTED_PROPERTIES:
            for keyword in ("minProperties", "maxProperties"):
                if schema.pop(keyword, None) is not None:
                    self.cannot_enforce(f"{keyword} beside more than {MAX_COUNTED_PROPERTIES} properties", where)
        if "patternProperties" in schema:
            named = ((self._pattern(key, where), part) for key, part in schema["patternProperties"].items())
            schema["patternProperties"] = {".*" if key is None else key: part for key, part in named}
        return schema

    def _pattern(self, given: str, where: str) -> str | None:
        """Even to write a pattern's rules can take xgrammar long, so its cost is checked before that."""
        if needs_json_escape(pattern := plain_pattern(given)):
            self.cannot_enforce(f"the quote, backslash or control character in the pattern {given!r:.80}", where)
            return None
        try:
            self._pattern_costs[pattern] = pattern_cost(pattern)
        except RuntimeError as error:
            self.cannot_enforce(f"the pattern {given!r:.80}: {str(error).strip().rstrip('.')}", where)
            return None
        check_cost(sum(self._pattern_costs.values()))
        return pattern

    def _with_parts(self, schema: Schema, where: str, depth: int) -> Schema:
        for keyword, value in schema.items():
            at = f"{where}/{keyword}"
            if keyword in _HOLDS_ONE:
                schema[keyword] = self._rewrite(value, at, depth)
            elif keyword in _HOLDS_NAMED:
                schema[keyword] = {key: self._rewrite(part, f"{at}/{key}", depth) for key, part in value.items()}
            elif keyword == "prefixItems":
                schema[keyword] = [self._rewrite(part, f"{at}/{n}", depth) for n, part in enumerate(value)]
        if "multipleOf" in schema and not _enforces_multiple(schema):
            self.cannot_enforce("this multipleOf", where)
            del schema["multipleOf"]
        return schema

    def _referred(self, reference: str) -> Any:
        if reference != "#" and not reference.startswith("#/"):
            raise OptionError(f"the $ref {reference!r:.80} must point into the schema itself, as '#/$defs/name' does")
        part = self._source
        for step in reference.split("/")[1:]:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            members = {str(n): one for n, one in enumerate(part)} if isinstance(part, list) else part
            if not isinstance(members, Mapping) or key not in members:
                raise OptionError(f"the $ref {reference!r:.80} points to nothing")
            part = members[key]
        return part

    def _spend(self, where: str, depth: int) -> None:
        self._count += 1
        if self._count > MAX_SUBSCHEMAS:
            raise OptionError(f"it has more than {MAX_SUBSCHEMAS:,} subschemas")
        if depth > MAX_SCHEMA_DEPTH:
            raise OptionError(f"it is nested more than {MAX_SCHEMA_DEPTH} levels deep at {where:.80}")

    def cannot_enforce(self, what: str, where: str) -> None:
        if self._strict:
            raise OptionError(f"a grammar cannot enforce {what} (at {where:.200})")


def _expected_instead(keyword: str, value: Any) -> str | None:
    """Says what a keyword's value should be, if it is not that."""
    names = [value] if keyword == "type" and isinstance(value, str) else value
    if keyword in ("anyOf", "oneOf", "allOf", "enum", "prefixItems"):
        return None if isinstance(value, list) and value else "a list that is not empty"
    if keyword in ("type", "required"):
        return None if isinstance(names, list) and all(isinstance(name, str) for name in names) else "a list of names"
    if keyword in _HOLDS_NAMED:
        return None if isinstance(value, dict) else "an object"
    if keyword in ("$ref", "pattern", "format"):
        return None if isinstance(value, str) else "text"
    if keyword in _KEYWORDS_OF_TYPE["number"]:
        return None if "number" in json_type(value) else "a number"
    if keyword in _TIGHTER:
        return None if type(value) is int and value >= 0 else "a whole number of at least 0"
    return None


def _enforces_multiple(schema: Schema) -> bool:
    """That depends on xgrammar's version, the type, the size and the bounds. Where it does not, it only logs that."""
    number = {keyword: schema[keyword] for keyword in ("type", *_KEYWORDS_OF_TYPE["number"]) if keyword in schema}
    if "number" in _types(schema) or "integer" not in _types(schema):
        return False
    with_it, without = (str(Grammar.from_json_schema(one)) for one in (number, _without(number, "multipleOf")))
    return with_it != without or schema["multipleOf"] == 1


def _types(schema: Schema) -> list[str]:
    return [names] if isinstance(names := schema.get("type", []), str) else names


def _without(schema: Schema, keyword: str) -> Schema:
    return {key: value for key, value in schema.items() if key != keyword}
