"""Runs the doctor's checks in order. Each relies on those before it: a workload is judged only on a sound engine."""

from collections.abc import Iterator, Sequence

import torch
from rich.console import Console
from rich.progress import track

from dflash.engine.engine import Engine
from dflash.errors import OptionError
from dflash.eval.doctor.checkpoint_checks import finite_finding, floor_finding, taps_finding
from dflash.eval.doctor.engine_checks import engine_findings, run_probes
from dflash.eval.doctor.evidence import Evidence, precision_of
from dflash.eval.doctor.findings import Diagnosis, Finding, lead
from dflash.eval.doctor.more_text import settle_taps
from dflash.eval.doctor.replay import Case
from dflash.eval.doctor.workload_checks import Experiments, spread
from dflash.eval.intervals import pooled
from dflash.eval.run import RequestResult, Run
from dflash.eval.tokenized import TokenizedWorkload
from dflash.eval.workload import Workload
from dflash.prompts import PromptRecord
from dflash.request import SamplingNeeds, SamplingParams

WORST, OTHERS = 16, 48  # the requests that are replayed
_MIN_TOKENS, _MIN_MEAN_TOKENS = 32, 8  # in all and in an answer; with fewer, the answers' ends cap acceptance


def examine(
    engine: Engine,
    run: Run,
    records: Sequence[PromptRecord],
    params: SamplingParams,
    reference: Sequence[PromptRecord] | None,
    progress: bool,
) -> Diagnosis:
    """Diagnoses `run`, which `engine` made from `records` and `params`."""
    pair, raw = engine.pair, run.settings["template"] is None
    workload = TokenizedWorkload(records, params, pair.tokenizer, engine.max_seq_len, run.settings["thinking"], raw)
    # A later turn that left no room for an answer never reached the models.
    ran = [request for request in run.requests if request.prompt_tokens < engine.max_seq_len]
    broken = [request for request in ran if request.finish_reason == "error" or request.nonfinite_drafts]
    cases = list(_cases(workload, run, {request.id for request in requests_to_replay(ran, broken)}))
    if not broken and not any(case.emitted for case in cases):
        raise OptionError("no answer is longer than one token, so nothing was drafted; raise max_tokens")

    evidence = Evidence(pair, engine.block_size, sum(len(case.answer) for case in cases), precision_of(engine))
    with torch.cuda.device(pair.device if pair.device.type == "cuda" else -1):
        for case in track(cases, "rescore", console=Console(stderr=True), disable=not progress):
            evidence.add(case, is_argmax(params, records))
        findings = [finite_finding(broken, evidence)]
        if findings[0].cause != "checkpoint":
            findings += engine_findings(evidence, run_probes(engine, cases, params.max_tokens))
            settle_taps(engine, evidence, workload, cases, reference)
            findings.append(taps_finding(evidence))
    if Diagnosis(findings).passed:
        findings += judge_workload(Experiments(engine, run, records, workload, progress), evidence, reference)
    return Diagnosis(findings, run)


def judge_workload(
    experiments: Experiments, evidence: Evidence, reference: Sequence[PromptRecord] | None
) -> list[Finding]:
    """Runs the experiments. Acceptance near the floor is the checkpoint's fault only if none of them lifts it."""
    requests = experiments.run.requests
    tokens = sum(request.token_count for request in requests)
    if tokens < max(_MIN_TOKENS, _MIN_MEAN_TOKENS * len(requests)):
        found = f"not judged: {tokens} tokens in {len(requests)} answers are too few"
        return [lead("workload", found)]
    findings = list(experiments.findings(evidence, reference))
    floor = floor_finding(pooled(requests) or 1, experiments.figures)
    return [floor] if floor.cause == "checkpoint" else [floor, *findings]


def requests_to_replay(requests: list[RequestResult], broken: list[RequestResult]) -> list[RequestResult]:
    ranked = sorted(requests, key=lambda request: request.acceptance_length or float("inf"))
    return broken[:WORST] + ranked[:WORST] + spread(ranked[WORST:], OTHERS)


def _cases(workload: Workload, run: Run, wanted: set[str]) -> Iterator[Case]:
    """Rebuilds the wanted requests' prompts, since a run does not keep their tokens."""
    by_id = {request.id: request for request in run.requests}
    for turn in workload.turns(by_id):
        if turn.id in wanted:
            yield Case(turn.id, turn.token_ids, by_id[turn.id].token_ids, by_id[turn.id].emitted)


def is_argmax(params: SamplingParams, records: Sequence[PromptRecord]) -> bool:
    is_constrained = any(record.constraints or record.has_strict_tool for record in records)
    return not is_constrained and not any(SamplingNeeds.of(params)._replace(logprobs=False))
