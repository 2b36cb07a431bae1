"""Tells for each step of a chat's answer whether it drafted reasoning, the answer itself or a tool call."""

from dataclasses import replace
from itertools import accumulate, pairwise

from dflash.chat.reply import ANSWER, ReplyFormat, ReplyParser
from dflash.engine.inputs import InputProcessor
from dflash.request import Completion
from dflash.scheduler.detokenizer import Detokenizer


def parts_of_steps(inputs: InputProcessor, reply: ReplyFormat | None, answer: Completion) -> str:
    """Returns a letter for each entry of `emitted`: the part in which its step began. It is empty if all are answer."""
    reply, prompt = reply or ReplyFormat(), answer.prompt_token_ids
    if inputs.opens_reasoning(prompt):
        reply = replace(reply, start="reasoning")
    parser, detokenizer = (
        ReplyParser(reply, str),
        Detokenizer(inputs.tokenizer.spelling(inputs.special_tags(reply)), prompt),
    )
    state, parts = detokenizer.start, []
    for start, end in pairwise(accumulate([1, *answer.emitted][:-1], initial=0)):  # prefill gives the first token
        state, text = detokenizer.push(state, answer.token_ids[start:end])
        parser.push(text)
        parts.append(parser.part)
    return "".join(parts) if set(parts) - {ANSWER} else ""
