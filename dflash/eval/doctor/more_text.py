"""Fetches more text where other taps lead, but the run's own answers are too short to tell."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from dflash.engine.engine import Engine
from dflash.errors import PromptError
from dflash.eval.doctor.evidence import TRIAL_ANCHORS, Evidence
from dflash.eval.doctor.replay import Case
from dflash.eval.doctor.workload_checks import reference_prompts
from dflash.eval.prompt_tokens import encode_record
from dflash.eval.workload import Workload
from dflash.prompts import PromptRecord
from dflash.request import SamplingParams

_PROMPTS, _TOKENS = 8, 64  # of one round


def settle_taps(
    engine: Engine,
    evidence: Evidence,
    workload: Workload,
    cases: Sequence[Case],
    reference: Sequence[PromptRecord] | None,
) -> None:
    """Adds greedy answers to `evidence` until the lead is settled, or twice the usual anchors have been tried."""
    if not evidence.has_open_taps:
        return
    prompts = [prompt for prompt in _prompts(engine, workload, cases, reference) if len(prompt) < engine.max_seq_len]
    for start in range(0, len(prompts), _PROMPTS):
        tried = max(trial.steps for trial in evidence.neighbours.values())
        if not evidence.has_open_taps or tried >= 2 * TRIAL_ANCHORS:
            return
        answers = engine.generate(prompts[start : start + _PROMPTS], SamplingParams(max_tokens=_TOKENS))
        for number, answer in enumerate(answers, start):
            evidence.add_for_taps(Case(f"further text {number}", answer.prompt_token_ids, answer.token_ids, []))


def _prompts(
    engine: Engine, workload: Workload, cases: Sequence[Case], reference: Sequence[PromptRecord] | None
) -> Iterator[list[int]]:
    """Yields the answers that the token limit cut, to be continued, and then the reference prompts."""
    for case in cases:
        if len(case.answer) == workload.params.max_tokens:
            yield case.prompt + case.answer
    for record in reference_prompts(reference):
        with suppress(PromptError):  # the template may refuse a prompt that is not the user's
            yield encode_record(engine.pair.tokenizer, record, workload.thinking, workload.raw)
