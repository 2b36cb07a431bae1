"""From prompts to a drafter: answers, steps, export."""

import json
import os
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from dflash import checks
from dflash.config import EngineOptions
from dflash.errors import CheckpointError, OptionError
from dflash.eval.fingerprint import checkpoint_hash
from dflash.eval.prompt_tokens import encode_record, warn_of_ignored_tools
from dflash.files import check_writable
from dflash.models.drafters.export import FILES, save_drafter
from dflash.models.drafters.spec import ARCHITECTURES
from dflash.models.pair import Pair, PairSpec, placement
from dflash.models.tokenizer import Tokenizer
from dflash.parallel.watchdog import detect_lost_rank
from dflash.prompts import load_prompts
from dflash.train import recipe
from dflash.train.answers import Answers, AnswerSettings
from dflash.train.batches import Batches
from dflash.train.budget import Budget, TrainProgress
from dflash.train.card import model_card
from dflash.train.checkpoint import Record, read_record, restore, write_checkpoint
from dflash.train.dataset import Dataset
from dflash.train.heldout import acceptance_length
from dflash.train.learner import Learner, Speedups
from dflash.train.loop import Loop
from dflash.train.options import TrainOptions
from dflash.train.start import draft_shape, first_weights, shape_settings
from dflash.train.team import Team
from dflash.train.writer import try_lock, write_answers

_CHECKPOINT = "checkpoint.safetensors"
_BINDING = (  # a resumed run must repeat these options
    *("raw", "thinking", "max_tokens", "answers_per_prompt", "held_out", "loss", "gamma", "steps", "seconds"),
    *("batch_tokens", "batch_anchors", "accumulate", "learning_rate", "weight_decay", "warmup", "long_share", "seed"),
)


@dataclass(frozen=True)
class TrainResult:
    drafter: Path | None
    """The folder to pass as `draft`. None with `answers_only`."""
    answers: Path
    steps: int = 0
    seconds: float = 0.0
    acceptance_length: float | None = None
    """The acceptance length on the held-out prompts, if there are any."""


def _to_stderr(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def train(
    *,
    prompts: str | os.PathLike[str],
    out: str | os.PathLike[str],
    log: Callable[[str], None] | None = _to_stderr,
    **options: Any,
) -> TrainResult:
    """Trains a drafter into the folder `out`. The keywords are the flags of `dflash train`; `log` takes progress."""
    checks.known_keys("option", options, [option.name for option in fields(TrainOptions)])
    given = TrainOptions(prompts, out, **options)  # type: ignore[arg-type]
    dtype, device = placement(EngineOptions(device=given.device, dtype=given.dtype))
    dtype = torch.float32 if dtype == torch.float16 else dtype  # float16 would need loss scaling
    team = Team(device)
    with ExitStack() as stack, torch.enable_grad(), detect_lost_rank() if team.size > 1 else nullcontext():
        if team.device.type == "cuda":
            stack.enter_context(torch.cuda.device(team.device))
        try:
            return _Run(given, team, dtype, log if log and team.rank == 0 else lambda line: None).finish(stack)
        except torch.OutOfMemoryError as error:
            raise OptionError(
                f"training does not fit the device; lower batch_anchors or batch_tokens, and raise accumulate: {error}"
            ) from None


class _Run:
    """One training run. Its constructor checks all that can be checked without weights, and writes nothing."""

    def __init__(self, given: TrainOptions, team: Team, dtype: torch.dtype, log: Callable[[str], None]) -> None:
        self.team, self.dtype, self.log = team, dtype, log
        self.path = given.work / _CHECKPOINT
        records = load_prompts(
            given.prompts,
            limit=given.limit,
            all_turns=not given.raw,
            prompt_format=given.prompt_format,
            encoding=given.encoding,
        )
        self.pair_spec = PairSpec.read(given.model, None, given.revision, adapter=given.adapter)
        source, target = self.pair_spec.target_source, self.pair_spec.target
        assert source is not None
        tokenizer = Tokenizer.load(source)
        if tokenizer.backend is None:
            raise CheckpointError(f"{source.label} has no tokenizer, and training starts from text")
        given = recipe.with_known_drafter(given, source)
        self.init = recipe.open_init(given)
        self.config, self.draft = draft_shape(given, self.init, target, tokenizer)
        self.options = options = recipe.with_defaults(given, source.name, target, self.draft.block_size, team.device)
        settings = AnswerSettings(options.raw, options.thinking, options.max_tokens)
        encode_record(tokenizer, records[0], options.thinking, options.raw)
        if team.rank == 0 and not options.raw:
            warn_of_ignored_tools(tokenizer, records)
        root = options.answers or options.work / "answers"
        self.answers = Answers(root, records, checkpoint_hash(source), tokenizer, settings)

    def finish(self, stack: ExitStack) -> TrainResult:
        options, team = self.options, self.team
        record = None if options.answers_only else team.first(lambda: self._claim_out(stack))
        pair = self.pair_spec.build(self.dtype, team.device)
        drafter = first_weights(self.draft, self.init, options.seed, team.device, self.pair_spec.target)
        settings = self._settings()
        if record:
            record.check_settings(settings)
        pieces, data = self._data(pair, record)
        figures = data.figures()
        summary = (
            f"data: {figures['answer_tokens']:,} answer tokens in {figures['sequences']:,} sequences, "
            f"{figures['held_out']} prompts held out"
        )
        if data.left_out:
            summary += f"; {data.left_out:,} sequences have nothing to learn within batch_tokens"
        self.log(summary)
        if options.answers_only:
            return TrainResult(None, self.answers.folder)
        if record and record.checksum != figures["checksum"]:
            raise CheckpointError(f"the answers in {self.answers.folder} are not those that the run began with")

        assert options.batch_tokens and options.batch_anchors  # noqa: PT018
        shape = options.batch_tokens, options.batch_anchors
        batches = Batches(data.training, *shape, self.draft.block_size, options.long_share, options.seed)
        speedups = Speedups.on(team.device, options.compile, options.graph, options.kernels)
        learner = Learner(pair.target, drafter, team.accelerator, speedups, options.gamma, options.weight_decay)
        if record:
            restore(self.path, learner.state())
            self.log(f"resuming after step {record.progress.step:,}")
        else:
            learner.fit_scales(next(batches.stream()), keep_function=options.init is not None)
        state = record or Record(settings, pieces, figures["checksum"], TrainProgress())
        steps = options.steps
        if steps is None and options.seconds is None:
            steps = recipe.default_steps(figures["tokens"], shape[0] * options.accumulate * team.size)

        def measure() -> float | None:
            return acceptance_length(learner, data.held_out, *shape)

        def save() -> None:
            write_checkpoint(self.path, state, learner.state())

        def export() -> float | None:
            learner.finish()
            acceptance = measure()
            card = model_card(options, settings, drafter, figures, state.progress, acceptance)
            save_drafter(drafter, self.config, card, options.out)
            self.path.unlink()
            return acceptance

        if options.init and not record and (before := team.first(measure)) is not None:
            self.log(f"step 0: held-out acceptance length {before:.3f}")
        budget = Budget(steps, options.seconds, options.warmup, state.progress)
        Loop(options, team, learner, batches, budget, measure, save, self.log).run()
        now = state.progress
        return TrainResult(options.out, self.answers.folder, now.step, now.seconds, team.first(export))

    def _settings(self) -> dict[str, Any]:
        options, answers = self.options, self.answers
        return {
            "target": answers.target_hash,
            "tokenizer": answers.tokenizer_hash,
            "prompts": answers.prompts_hash,
            "init": self.init and checkpoint_hash(self.init),
            **shape_settings(self.config, self.draft),
            **{name: getattr(options, name) for name in _BINDING},
            "dtype": str(self.dtype).removeprefix("torch."),
            "processes": self.team.size,
        }

    def _claim_out(self, stack: ExitStack) -> Record | None:
        """Locks the folder for this run, and returns the checkpoint's record if it resumes."""
        options, out = self.options, self.options.out
        for name in FILES:
            check_writable(out / name)
        if (out / "config.json").exists() and not _is_drafter(out):
            raise OptionError(f"{out} holds a config.json that is no drafter's; name another folder")
        record = read_record(self.path) if options.resume and self.path.exists() else None
        exporting = record is not None and record.progress.share == 1
        if not options.overwrite and not exporting:
            if taken := [name for name in FILES if (out / name).exists()]:
                what = "a finished drafter" if "config.json" in taken else taken[0]
                raise OptionError(f"{out} holds {what}; name another folder, or replace it with --overwrite")
            if self.path.exists() and record is None:
                raise OptionError(f"{out} holds an unfinished run; go on with --resume, or drop it with --overwrite")
        if (lock := try_lock(options.work / "lock")) is None:
            raise OptionError(f"another run is training into {out}")
        stack.callback(lock.release)
        for partial in options.work.glob(".*.partial"):  # of a checkpoint that a kill cut short
            partial.unlink()
        return record

    def _data(self, pair: Pair, record: Record | None) -> tuple[list[str], Dataset]:
        options, answers, start = self.options, self.answers, time.monotonic()
        assert options.max_batch and options.batch_tokens  # noqa: PT018
        wanted = answers.pieces(options.answers_per_prompt)
        if record:
            used = set(record.pieces)
            wanted = [piece for piece in wanted if piece in used]
        engine = EngineOptions(
            options.model,
            dtype=options.dtype,
            max_batch=options.max_batch,
            revision=options.revision,
            adapter=options.adapter,
        )
        seconds = None if record else options.answer_seconds
        write_answers(answers, wanted, pair, engine, seconds, options.answer_workers, self.log)
        self.team.meet()
        pieces = self.team.first(lambda: [piece for piece in wanted if answers.path(piece).exists()])
        self.log(f"answers: {len(pieces):,} of {len(wanted):,} pieces are ready, {time.monotonic() - start:.0f} s")
        examples = [example for piece in pieces for example in answers.load(piece, pair.target.spec.vocab_size)]
        asked = {job.prompt for piece in pieces for job in answers.jobs(piece)}
        if skipped := len(asked - {example.prompt for example in examples}):
            self.log(f"answers: {skipped:,} prompts are too long to answer, and are left out")
        by_default = 128 if pair.device.type == "cuda" else 8
        return pieces, Dataset.of(examples, options.batch_tokens, options.held_out, by_default)


def _is_drafter(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError, RecursionError):
        config = json.loads((folder / "config.json").read_bytes())
        is_known = config.get("architectures") in [[name] for name in ARCHITECTURES]
        return is_known or config.get("speculators_model_type") in ("dflash", "dspark")
    return False
