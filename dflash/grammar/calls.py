"""The grammar of tool calls, in each format that `dflash.chat` parses and as the templates print them."""

import json
from collections.abc import Mapping

from dflash.chat.call import CLOSER, OPENER
from dflash.chat.json_calls import BARE_JSON
from dflash.chat.reply import ReplyFormat
from dflash.chat.xml_calls import XML
from dflash.errors import OptionError
from dflash.grammar import ebnf
from dflash.grammar.ebnf import Format
from dflash.grammar.schema import EnforceableSchema, Schema

_PARAMETER, _PARAMETER_END = "<parameter=", "</parameter>"
_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}  # some templates print these
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def only_calls(reply: ReplyFormat) -> Format:
    """One call, or several where the chat allows them."""
    call = ebnf.one_of(_calls(reply))
    if not reply.parallel or reply.calls is BARE_JSON:
        return call
    return ebnf.sequence(call, ebnf.repeated(ebnf.sequence(ebnf.text("\n"), call)))


def text_or_calls(reply: ReplyFormat) -> Format:
    """Any text, in which whatever begins as a call goes on as a good one."""
    if reply.calls is BARE_JSON:
        return ebnf.one_of([only_calls(reply), ebnf.regex(r"[ \n]{0,2}[^{ \t\r\n][\s\S]*")])
    tags = {"triggers": [OPENER], "tags": _calls(reply), "stop_after_first": not reply.parallel}
    return {"type": "triggered_tags", **tags}


def _calls(reply: ReplyFormat) -> list[Format]:
    calls = []
    for name in reply.required or reply.schemas:
        try:
            calls.append(_call(name, reply))
        except OptionError as error:
            raise OptionError(f"the parameters of {name!r:.80}: {error}") from None
    return calls


def _call(name: str, reply: ReplyFormat) -> Format:
    given, strict = reply.schemas[name], name in reply.strict
    if not isinstance(given, Mapping | None):
        raise OptionError(f"they must be a schema, not {given!r:.80}")
    schema = EnforceableSchema(_NO_ARGUMENTS if given is None else {"type": "object", **given}, strict)
    if reply.calls is XML:
        forms = ebnf.one_of(_parameters(one, schema) for one in schema.alternatives(schema.root))
        return ebnf.between(f"{OPENER}\n<function={name}>\n", forms, f"</function>\n{CLOSER}")
    head, arguments = f'{{"name": {json.dumps(name, ensure_ascii=False)}, ', schema.standalone(schema.root)
    if reply.calls is BARE_JSON:
        return ebnf.between(f'{head}"parameters": ', ebnf.json_value(arguments), "}")
    return ebnf.between(f'{OPENER}\n{head}"arguments": ', ebnf.json_value(arguments), f"}}\n{CLOSER}")


def _parameters(own: Schema, schema: EnforceableSchema) -> Format:
    """The declared parameters in their order, or any if none is declared."""
    for keyword in ("enum", "minProperties", "maxProperties", "patternProperties", "propertyNames"):
        if keyword in own:
            schema.cannot_enforce(f"{keyword} in a call that is written as XML", "#")
    if "properties" not in own and (others := own.get("additionalProperties", True)) is not False:
        key = ebnf.sequence(ebnf.text(_PARAMETER), ebnf.regex(r"[\w.-]+"))
        return ebnf.repeated(ebnf.sequence(key, _tagged_value(others, schema)))
    parameters = [ebnf.text("")]
    for key_name, part in own.get("properties", {}).items():
        if part is not False:
            parameter = ebnf.sequence(ebnf.text(_PARAMETER + key_name), _tagged_value(part, schema))
            parameters.append(parameter if key_name in own.get("required", ()) else ebnf.optional(parameter))
    return ebnf.sequence(*parameters)


def _tagged_value(part: Schema | bool, schema: EnforceableSchema) -> Format:
    values = [value for one in schema.alternatives(part) for value in _values(one, schema)]
    return ebnf.sequence(ebnf.text(">\n"), ebnf.one_of(values), ebnf.text(f"{_PARAMETER_END}\n"))


def _values(own: Schema, schema: EnforceableSchema) -> list[Format]:
    """Each ends with a line break. A string is raw text, and any other value is JSON."""
    if "enum" in own:
        texts = (one if isinstance(one, str) else json.dumps(one, ensure_ascii=False) for one in own["enum"])
        return [ebnf.text(f"{text}\n") for text in texts]
    types = own.get("type", "string")  # with no type, any text is a good value
    values = []
    for name in [types] if isinstance(types, str) else types:
        values.append(
            _raw_string(own) if name == "string" else _line(ebnf.json_value(schema.standalone(own | {"type": name})))
        )
        values += (ebnf.text(f"{word}\n") for word in _PYTHON_WORDS.get(name, ()))
    return values


def _raw_string(own: Schema) -> Format:
    """A value with a tag of the form in it could not be told from two values."""
    if "pattern" in own:
        return _line(ebnf.regex(own["pattern"]))
    if own.get("minLength", 0) or "maxLength" in own:
        # If the class held the line break that ends it, each count would take a pass over the vocabulary to compile.
        return ebnf.regex(rf"[^<\n]{{{own.get('minLength', 0)},{own.get('maxLength', '')}}}\n")
    return _line(ebnf.text_without(_PARAMETER, _PARAMETER_END))


def _line(value: Format) -> Format:
    return ebnf.sequence(value, ebnf.text("\n"))
