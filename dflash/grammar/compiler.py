"""Compiles what a request allows into a grammar over the target's tokens. It runs on the caller's thread."""

import json
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache

import torch
from xgrammar import GrammarCompiler, TokenizerInfo

from dflash.chat.options import ChatOptionError
from dflash.chat.reply import THINK, THINK_END, ReplyFormat
from dflash.errors import OptionError
from dflash.grammar import calls, ebnf
from dflash.grammar.cost import check_cost, grammar_cost
from dflash.grammar.ebnf import Format
from dflash.grammar.matcher import RequestGrammar
from dflash.grammar.schema import EnforceableSchema
from dflash.models.tokenizer import Tokenizer
from dflash.request import SamplingParams

MAX_SOURCE_CHARACTERS = 100_000  # of a schema, a regex, the choices, a grammar, or all of a chat's tools
CACHE_BYTES = 256 * 2**20
_MAX_THREADS = 8
_LOG_PREFIX = re.compile(r"\[[\d:]+\] \S+:\d+: (Check failed: .*? is false: )?")


class Grammars:
    """Any number of threads can use it at once."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary
        self._compiler = cache(self._new_compiler)
        self._making_compiler = threading.Lock()

    def compile(self, params: SamplingParams, reply: ReplyFormat, tags: frozenset[int]) -> RequestGrammar:
        """Of the special tokens, an answer can have only these `tags`, and a stop token at its end."""
        option = params.grammar_option or ("response_format" if reply.json_schema else "tools")
        end_ids = self._tokenizer.eos_ids.union(params.stop_token_ids)
        with _about(option):
            if self._tokenizer.backend is None:
                raise OptionError("the target has no tokenizer")
            if not end_ids:
                raise OptionError("the target has no end-of-sequence token to end the answer; set stop_token_ids")
            answer = _after_reasoning(_answer(params, reply), reply)
            source = json.dumps({"type": "structural_tag", "format": answer})
            check_cost(grammar_cost(source))
            with self._making_compiler:
                compiler = self._compiler(tags)
            compiled = compiler.compile_structural_tag(source)
        return RequestGrammar(compiled, end_ids, params.ignore_eos)

    def _new_compiler(self, tags: frozenset[int]) -> GrammarCompiler:
        """It gets the bytes that the detokenizer will give, so the two cannot differ. A token without any is barred."""
        spelling = self._tokenizer.spelling(tags)
        tokens = [spelling.in_text(token) for token in range(self._vocabulary)]
        info = TokenizerInfo(tokens, stop_token_ids=sorted(self._tokenizer.eos_ids))
        threads = min(_MAX_THREADS, torch.get_num_threads())
        return GrammarCompiler(info, max_threads=threads, cache_limit_bytes=CACHE_BYTES)


def _answer(params: SamplingParams, reply: ReplyFormat) -> Format:
    """With both tools and a grammar, the model either calls or gives its final answer."""
    if params.grammar_option and reply.json_schema:
        raise OptionError("the chat has a response_format too")
    content = _content(params, reply.json_schema)
    if not reply.calls:
        assert content is not None
        return content
    with _about("tools"):
        _check_size(json.dumps(reply.schemas, default=str))
        if reply.required:
            return calls.only_calls(reply)
        return calls.text_or_calls(reply) if content is None else ebnf.one_of([calls.only_calls(reply), content])


def _content(params: SamplingParams, chats_schema: str | None) -> Format | None:
    if isinstance(source := params.json_schema or chats_schema, str):
        _check_size(source)
        return _json(source)
    if params.regex is not None:
        _check_size(params.regex)
        return ebnf.regex(params.regex)
    if params.choice is not None:
        _check_size("".join(params.choice))
        return ebnf.ebnf("root ::= " + " | ".join(json.dumps(one, ensure_ascii=False) for one in params.choice))
    if params.grammar is not None:
        _check_size(params.grammar)
        return ebnf.ebnf(params.grammar.removeprefix("\ufeff"))
    return None


@lru_cache(64)
def _json(source: str) -> Format:
    schema = EnforceableSchema(json.loads(source), strict=True)
    return ebnf.json_value(schema.standalone(schema.root))


def _after_reasoning(answer: Format, reply: ReplyFormat) -> Format:
    """The reasoning is part of the grammar, so it may end at any row of a block. The answer cannot end inside it."""
    if reply.start == "content" or (reply.start == "either" and not reply.may_reason):
        return answer
    opener = THINK if reply.start == "either" else ""
    reasoning = ebnf.sequence(ebnf.between(opener, ebnf.text_without(), THINK_END), ebnf.regex(r"\n{0,2}"))
    return ebnf.sequence(ebnf.optional(reasoning) if opener else reasoning, answer)


def _check_size(source: str) -> None:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise OptionError(f"it has {len(source):,} characters, and the limit is {MAX_SOURCE_CHARACTERS:,}")


@contextmanager
def _about(option: str) -> Iterator[None]:
    """xgrammar raises a `RuntimeError`, or one derived from it, for whatever it cannot take."""
    try:
        yield
    except ChatOptionError:
        raise
    except (OptionError, RuntimeError, UnicodeError) as error:
        # xgrammar can quote half a character, and Python then fails to decode its message.
        message = error.object.decode(errors="replace") if isinstance(error, UnicodeDecodeError) else str(error)
        cause = " ".join(_LOG_PREFIX.sub("", message).split())
        raise ChatOptionError(f"{option} cannot be used: {cause:.400}", option) from None
