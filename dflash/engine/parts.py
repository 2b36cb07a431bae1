"""Tells for each step of a chat's answer whether it drafted reasoning, the answer itself or a tool call."""

from dataclasses import replace
from itertools import accumulate, pairwise

from dflash.chat.reply import ANSWER, ReplyFormat, ReplyParser
from dflash.chat.template import opens_reasoning
from dflash.engine.inputs import InputProcessor
from dflash.request import Completion
from dflash.scheduler.detokenizer import Detokenizer

_PROMPT_TAIL = 16  # tokens that hold an opening tag and the white space after it


def parts_of_steps(inputs: InputProcessor, reply: ReplyFormat | None, answer: Completion) -> str:
    """Returns a letter for each entry of `emitted`: the part in which its step began. It is empty if all are answer."""
    reply, tokenizer = reply or ReplyFormat(), inputs.tokenizer
    tags, tail = inputs.special_tags(reply), answer.prompt_token_ids[-_PROMPT_TAIL:]
    if opens_reasoning(tokenizer.decode(tail, shown=tags)):
        reply = replace(reply, start="reasoning")
    parser, detokenizer = ReplyParser(reply, str), Detokenizer(tokenizer.spelling(tags), tail)
    state, parts = detokenizer.start, []
    for start, end in pairwise(accumulate([1, *answer.emitted][:-1], initial=0)):  # prefill gives the first token
        state, text = detokenizer.push(state, answer.token_ids[start:end])
        parser.push(text)
        parts.append(parser.part)
    return "".join(parts) if set(parts) - {ANSWER} else ""
