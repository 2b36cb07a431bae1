"""The backend for an engine in this process, or on the ranks of `torchrun`."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

from dflash.chat.options import response_schema
from dflash.chat.reply import ReplyFormat
from dflash.engine.engine import Engine
from dflash.engine.parts import parts_of_steps
from dflash.errors import InternalError, OptionError, PromptError, RankError
from dflash.eval.backend import Backend, Ended, Sharing, T
from dflash.eval.digest import digest
from dflash.eval.marks import last_mark, mark_text
from dflash.eval.prompt_tokens import template_keywords
from dflash.eval.rescore import first_difference
from dflash.eval.run import Difference, RequestResult
from dflash.eval.settings import default_thinking, describe
from dflash.eval.tokenized import TokenizedWorkload
from dflash.eval.workload import Turn, Workload
from dflash.parallel.replicas import Replicas
from dflash.parallel.world import join, world_size
from dflash.prompts.record import PromptRecord, Tool
from dflash.request import Completion, SamplingParams
from dflash.scheduler.request import NOT_FINITE


class LocalBackend(Backend):
    def __init__(self, engine: Engine, speedup: bool, data_parallel: bool) -> None:
        if engine.busy:
            raise OptionError("the engine has requests of its own under way; let them end first")
        if speedup and engine.step_tokens == 1:
            raise OptionError("speedup needs a drafter, to compare with plain decoding")
        self._engine = self._answering = engine
        self._data_parallel = data_parallel
        self._drafting = True
        self._needs_sibling = speedup and engine.options.kv_cache.prefix_caching is not False
        self._job: str | None = None
        self._longest = 0
        replica, place = divmod(join().rank if world_size() > 1 else 0, engine.options.ranks)
        self.replica = None if place else replica

    def default_thinking(self) -> bool | None:
        return default_thinking(self._engine)

    def workload(
        self, records: Sequence[PromptRecord], params: SamplingParams, thinking: bool | None, raw: bool
    ) -> Workload:
        engine = self._engine
        workload = TokenizedWorkload(records, params, engine.pair.tokenizer, engine.max_seq_len, thinking, raw)
        self._workload, self._longest = workload, min(workload.longest, engine.max_seq_len)
        self.compile_grammars(workload)
        return workload

    def compile_grammars(self, workload: Workload) -> None:
        """Checks the prompts' grammars, and compiles them before the clock starts."""
        for turn in workload.first_turns:
            try:
                prompt, own, keywords = self.request_for(workload, turn)
                if keywords or own.grammar_option:
                    self._engine.core.inputs.from_either(prompt, own, keywords)
            except OptionError as error:
                raise PromptError(f"prompt {turn.id!r:.60}: {error}") from None

    def describe(self, workload: Workload) -> dict[str, Any]:
        assert isinstance(workload, TokenizedWorkload)
        settings, ranks = describe(self._engine, workload), self._engine.options.ranks
        if self._data_parallel:
            self._job = _job_hash(settings, workload)
            if world_size() > ranks:
                settings["hardware"]["replicas"] = world_size() // ranks
        if self._needs_sibling:
            settings["options"]["kv_cache"]["prefix_caching"] = False
        return settings

    def stop_drafting(self) -> None:
        """Makes the answers from here on those of plain decoding."""
        self._drafting, self._needs_sibling = False, True

    @contextmanager
    def warmed_up(self, workload: Workload) -> Iterator[None]:
        with self._sibling() if self._needs_sibling else nullcontext(self._engine) as self._answering:
            self._answering.warm_up(params=workload.params)
            self._answering.generate([[0]], SamplingParams(max_tokens=2, ignore_eos=True))
            yield

    def answer(self, workload: Workload, waiting: deque[Turn]) -> Generator[Ended, None, None]:
        engine = self._answering
        added: dict[int, Turn] = {}
        max_added = 2 * engine.options.max_batch  # the others wait, so that a later turn can go before them
        try:
            while waiting or added:
                ended = []
                while waiting and len(added) < max_added:
                    turn = waiting.popleft()
                    if len(turn.token_ids) < engine.max_seq_len:
                        prompt, params, keywords = self.request_for(workload, turn)
                        added[engine.add(prompt, params, **keywords)] = turn
                    else:  # an earlier answer took more tokens as text than when it was written
                        ended.append((turn, Completion("", [], turn.token_ids, "error", [])))
                ended += [
                    (added.pop(piece.request_id), piece.completion) for piece in engine.step() if piece.completion
                ]
                # Any other error says nothing about the models, so it is no result.
                results = [(turn, out) for turn, out in ended if out.error in (None, NOT_FINITE.message)]
                yield [(turn, self._result(workload, turn, out)) for turn, out in results]
                if len(results) < len(ended):
                    raise InternalError(next(out.error for turn, out in ended if (turn, out) not in results))
        except RankError:
            added.clear()  # no further step can run
            raise
        finally:
            for request_id in added:
                engine.abort(request_id)
            if added:
                engine.step()  # hands out their last pieces, so that the engine is idle again

    def finish(self, turn: Turn, result: RequestResult) -> RequestResult:
        inputs, shown, parts = self._engine.core.inputs, frozenset[int](), ""
        if not self._workload.raw:
            reply = ReplyFormat()
            with suppress(OptionError):  # as for two tools of one name, which a run without a grammar can have
                reply = inputs.chat_options({"tools": self._parsed_tools(turn.record)}).reply
            answer = Completion("", result.token_ids, turn.token_ids, result.finish_reason, result.emitted)
            parts = parts_of_steps(inputs, reply, answer)
            shown = inputs.special_tags(reply) if self._is_constrained_chat(self._workload, turn.record) else shown
        return replace(result, marks=mark_text(turn.token_ids, result, inputs.tokenizer.spelling(shown)), parts=parts)

    def sharing(self, total: int) -> Sharing:
        return Replicas(self._engine.options.ranks, total, self._job)

    def gather(self, read: Callable[[], list[T]]) -> list[T]:
        if world_size() == 1:
            return read()
        hosts = join().hosts
        shares = hosts.objects("the saved answers", None, hosts.together("reading the saved answers", read))
        return [entry for share in shares for entry in share]

    def differences(
        self, workload: Workload, drafted: Mapping[str, RequestResult], plain: Mapping[str, RequestResult]
    ) -> dict[str, Difference]:
        """Finds where each answer first differs from plain decoding's, with the target's logit margin there."""
        found = {}
        for turn, plain_turn in zip(workload.turns(drafted), workload.turns(plain), strict=True):
            if turn.token_ids == plain_turn.token_ids:  # else an earlier turn differs, and is reported
                answers = drafted[turn.id].token_ids, plain[turn.id].token_ids
                if difference := first_difference(self._engine.pair.target, turn.token_ids, *answers):
                    found[turn.id] = difference
        return found

    def request_for(self, workload: Workload, turn: Turn) -> tuple[Any, SamplingParams, dict[str, Any]]:
        """Returns the arguments of `Engine.add`. A grammar must know the reply's form, so it needs the messages."""
        record, params = turn.record, workload.params_for(turn)
        if record.response_format:
            params = replace(params, json_schema=response_schema(record.response_format))
        if not self._is_constrained_chat(workload, record):
            return turn.token_ids, params, {}
        keywords = template_keywords(record.tools, workload.thinking)
        return turn.messages, params, keywords | ({"tool_choice": record.tool_choice} if record.tool_choice else {})

    def _is_constrained_chat(self, workload: Workload, record: PromptRecord) -> bool:
        is_strict = record.has_strict_tool and self._parsed_tools(record)
        return not workload.raw and bool(record.constraints or workload.params.grammar_option or is_strict)

    def _parsed_tools(self, record: PromptRecord) -> list[Tool]:
        """Returns the record's tools, or none if the template has no calls that could be parsed and constrained."""
        return (
            list(record.tools)
            if record.tools and self._engine.core.inputs.chat_options({}).template.call_format
            else []
        )

    def _result(self, workload: Workload, turn: Turn, completion: Completion) -> RequestResult:
        return RequestResult(
            id=turn.id,
            token_ids=completion.token_ids,
            emitted=completion.emitted,
            finish_reason=completion.finish_reason,
            nonfinite_drafts=completion.nonfinite_drafts,
            category=turn.record.category,
            prompt_hash=workload.hashes[turn.id],
            prompt_tokens=len(turn.token_ids),
            prompt=turn.text,
            text=completion.text,
            marks=last_mark(completion, self._engine.step_tokens),  # `finish` derives the others
            checked_drafts=sum(completion.drafted),
            plain_steps=completion.drafted.count(0),
        )

    def _sibling(self) -> Engine:
        """Opens an engine on the same weights, with no prefix cache and a KV cache just large enough."""
        engine, pair = self._engine, self._engine.pair
        cache = replace(
            engine.options.kv_cache, max_bytes=None, pool_ratio=None, avg_seq_len=self._longest, prefix_caching=False
        )
        options = replace(engine.options, max_seq_len=engine.max_seq_len, kv_cache=cache)
        if not self._drafting:
            options, pair = replace(options, draft=None, lookup=None, sampled_drafts=None), replace(pair, drafter=None)
        second = Engine.from_options(options, pair)
        if second.options != options:
            second.close()
            raise OptionError(
                "speedup needs a second engine with the same batch, which does not fit; lower max_seq_len"
            )
        return second


def _job_hash(settings: dict[str, Any], workload: Workload) -> str:
    """Hashes what all replicas must have in common. Their folders and their hardware may differ."""
    models = {key: settings[key] and settings[key]["hash"] for key in ("model", "draft")}
    per_machine = {"options": None, "versions": None, "hardware": settings["hardware"]["dtype"]}
    return digest([settings | models | per_machine, list(workload.hashes)])
