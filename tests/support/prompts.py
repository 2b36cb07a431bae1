"""Messages, tools and prompt files for tests."""

import json

LAMP = {"name": "set_lamp", "parameters": {"type": "object", "properties": {"level": {"type": "integer"}}}}
PROBE = {"name": "read_probe", "parameters": {"type": "object", "properties": {"room": {"type": "string"}}}}
# For the letter tokenizer. It prints each tool's name, and each call's arguments, which must be a dict.
TOOL_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}{% endfor %}"
    "{% for m in messages %}b{{ m.content }}{% for call in m.tool_calls or [] %}"
    "{% for key, value in call.function.arguments | items %}{{ key }}{{ value }}{% endfor %}{% endfor %}c{% endfor %}d"
)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def system(content):
    return {"role": "system", "content": content}


def tool(function):
    return {"type": "function", "function": function}


def calling(name, arguments, content=""):
    return assistant(content) | {"tool_calls": [{"id": "c1"} | tool({"name": name, "arguments": arguments})]}


def result(content):
    return {"role": "tool", "content": content, "tool_call_id": "c1"}


def jsonl(entries):
    return "".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)


def texts(records):
    return [record.messages[-1]["content"] for record in records]
