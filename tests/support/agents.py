"""A small chat template for each tool-call format, and a target that says what a test tells it to."""

import shutil
from contextlib import contextmanager
from copy import copy
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer

from dflash import Engine
from dflash.engine.inputs import InputProcessor
from dflash.sampling.sampler import Choices, Sampler
from tests.support.scripted import ScriptedProposer
from tests.support.tiny import END_OF_TURN

_TOOLS = "{% if tools %}<|im_start|>tools\n{{ tools | map(attribute='function') | list | tojson }}<|im_end|>{% endif %}"
_THOUGHT = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"


def _template(turn, opening="", checks=""):
    turns = "{% for m in messages %}<|im_start|>{{ m.role ~ '\n' }}" + turn + "<|im_end|>{% endfor %}"
    return checks + _TOOLS + turns + "{% if add_generation_prompt %}<|im_start|>assistant\n" + opening + "{% endif %}"


TEMPLATES = {
    # The model opens its reasoning, and arguments may be text.
    "json": _template(
        _THOUGHT + "{{ m.content }}{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}<tool_call>\n"
        '{"name": "{{ c.function.name }}", "arguments": '
        "{{ c.function.arguments if c.function.arguments is string else c.function.arguments | tojson }}}\n"
        "</tool_call>{% endfor %}",
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
    ),
    # The prompt opens the reasoning, which has three levels, and only the first message may be the system's.
    "xml": _template(
        "{% if m.role == 'system' and not loop.first %}{{ raise_exception('a late system message') }}{% endif %}"
        + _THOUGHT
        + "{{ m.content }}{% for c in m.tool_calls %}{{ '\n' if m.content or not loop.first }}<tool_call>\n"
        "<function={{ c.function.name }}>\n{% for key, value in c.function.arguments | items %}<parameter={{ key }}>\n"
        "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>{% endfor %}",
        "<think>\n{% if enable_thinking is false %}{{ '\n' }}</think>\n\n{% endif %}",
        "{% if reasoning_effort is defined %}{% if reasoning_effort not in ('low', 'medium', 'xhigh') %}"
        "{{ raise_exception('no such effort') }}{% endif %}effort={{ reasoning_effort }};{% endif %}",
    ),
    # There is no reasoning, and a message has text or one call.
    "bare": _template(
        "{% if 'tool_calls' in m %}{% if m.tool_calls | length != 1 %}{{ raise_exception('one call') }}{% endif %}"
        '{"name": "{{ m.tool_calls[0].function.name }}", "parameters": '
        "{{ m.tool_calls[0].function.arguments | tojson }}}{% else %}{{ m.content }}{% endif %}"
    ),
}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


TOOLS = [tool("read", path={"type": "string"}), tool("edit", text={"type": "string"}, line={"type": "integer"})]
CALLS = [("read", {"path": "a.py"}), ("edit", {"text": '    return "é"\n', "line": 7})]
SPELT = {
    "json": [
        '<tool_call>\n{"name": "read", "arguments": {"path":"a.py"}}\n</tool_call>',
        '<tool_call>\n{"name": "edit", "arguments": {"text": "    return \\"é\\"\\n", "line": 7}}\n</tool_call>',
    ],
    "xml": [
        "<tool_call>\n<function=read>\n<parameter=path>\na.py\n</parameter>\n</function>\n</tool_call>",
        '<tool_call>\n<function=edit>\n<parameter=text>\n    return "é"\n\n</parameter>\n'
        "<parameter=line>\n7\n</parameter>\n</function>\n</tool_call>",
    ],
    "bare": [
        '{"name": "read", "parameters": {"path": "a.py"}}',
        '{"name": "edit", "parameters": {"text": "    return \\"é\\"\\n", "line": 7}}',
    ],
}
THINKING = {"json": "<think>\nHm.\n</think>\n\n", "xml": "Hm.\n</think>\n\n", "bare": ""}


def loop_replies(kind):
    """Two calls, one after the other, and then the answer."""
    return [THINKING[kind] + reply for reply in (*SPELT[kind], "Done.")]


def with_template(byte_pair, folder, template, special=()):
    """Returns a copy of the pair. The texts in `special` become the special tokens 259 and up."""
    target = shutil.copytree(byte_pair.target, folder / "target")
    (target / "chat_template.jinja").write_text(template)
    backend = Tokenizer.from_file(str(target / "tokenizer.json"))
    backend.add_special_tokens(list(special))
    backend.save(str(target / "tokenizer.json"))
    return replace(byte_pair, target=target)


class Script(ScriptedProposer):
    """Both the target and its drafter, for one request at a time. A step brings up to 64 tokens.

    The target gives the `replies` in turn, over and over. `prompts` has the text of each prompt so far.
    """

    max_depth = 63

    def __init__(self, replies=("",)):
        super().__init__([END_OF_TURN] * 1024, accepted=(2, 63, 0, 9))
        self.replies, self.prompts = list(replies), []

    def build(self, resources):
        """Each engine gets a drafter of its own, and all read the one text."""
        return ScriptedProposer.build(copy(self), resources)

    def install(self, set_attribute=setattr):
        requests_for, from_options = InputProcessor.requests_for, Engine.from_options

        def scripted(inputs, prompt, *rest):
            reply, tokenizer = self.replies[len(self.prompts) % len(self.replies)], inputs.tokenizer
            self.prompts.append(tokenizer.backend.decode(prompt.ids))
            text = [*prompt.ids, *tokenizer.encode(reply, False), END_OF_TURN]
            self._text[: len(text)] = torch.tensor(text)
            return requests_for(inputs, prompt, *rest)

        def choose(sampler, head, hidden, slots, positions, *_):
            return Choices(self._text[(positions + 1).clamp(max=len(self._text) - 1)])

        set_attribute(InputProcessor, "requests_for", scripted)
        set_attribute(Sampler, "choose", choose)
        set_attribute(Engine, "from_options", lambda *given, **keys: from_options(*given, **keys | {"proposer": self}))

    def say(self, *replies):
        self.replies, self.prompts = replies, []


@contextmanager
def installed_script():
    with pytest.MonkeyPatch.context() as patch:
        script = Script()
        script.install(patch.setattr)
        yield script


def serve_replies(replies):
    Script(replies).install()
