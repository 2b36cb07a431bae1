"""Whole runs on tiny targets."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from dflash import CheckpointError, Engine, OptionError, PromptError, SamplingParams
from dflash.models.loading.source import Source
from dflash.models.pair import PairSpec
from dflash.speculation.dflash import DFlashProposer
from dflash.train import run, train
from dflash.train.batches import Example, Pack
from dflash.train.dataset import Dataset
from dflash.train.learner import Learner, Speedups
from dflash.train.start import first_weights
from dflash.train.team import Team
from dflash.train.writer import try_lock
from tests.models.test_speculators import KEPT, converted
from tests.support import tiny
from tests.support.oracles import traces
from tests.support.peer import PeerJob, run_peer

WEIGHTS = "model.safetensors"
PARAMS = SamplingParams(max_tokens=32)


@pytest.fixture(scope="module")
def trained(letters, tmp_path_factory):
    """A Qwen3 target without a chat template, its drafter, the run's result and the run's data."""
    folder = tmp_path_factory.mktemp("trained")
    target = tiny.write_target(folder / "target", vocab_size=12)
    # With attention at full strength, a random target writes text that is close to noise.
    tensors = {name: x / 24 if "o_proj" in name else x.clone() for name, x in load_file(target / WEIGHTS).items()}
    save_file(tensors, target / WEIGHTS, {"format": "pt"})
    tiny.write_letter_tokenizer(target, 12)
    (target / "chat_template.jinja").unlink()
    sizes = {"max_tokens": 32, "block_size": 6, "batch_tokens": 384, "batch_anchors": 64, "steps": 150}
    data, real = [], Dataset.of
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dataset, "of", lambda *arguments: data.append(real(*arguments)) or data[0])
        result = train(model=target, prompts=letters, out=folder / "out", raw=True, device="cpu", held_out=24, **sizes)
    return tiny.TinyPair(target, result.drafter), result, data[0]


def pooled(completions):
    return np.mean([gain for completion in completions for gain in completion.emitted])


def test_a_tiny_pair_trains_to_an_acceptance_length_above_2(trained, tmp_path):
    pair, _, _ = trained
    prompts = tiny.random_prompts([13, 14, 15, 16] * 6, seed=3)  # longer than any training prompt
    untrained = tiny.write_drafter(tmp_path, pair.target)
    before, after = (pair.engine(draft=draft).generate(prompts, PARAMS) for draft in (untrained, pair.draft))
    assert len({tuple(done.token_ids) for done in after}) > 20
    assert pooled(before) < 1.5 < 2 < pooled(after)


def test_the_reported_acceptance_is_the_engines_on_prompts_that_training_never_saw(trained):
    pair, result, data = trained
    prompts = [example.tokens[~example.learned].tolist() for example in data.held_out]
    assert len(prompts) == 24
    assert not any(example.tokens[~example.learned].tolist() in prompts for example in data.training)
    assert result.acceptance_length == pytest.approx(pooled(pair.engine().generate(prompts, PARAMS)))
    assert f"Acceptance length {result.acceptance_length:.2f}" in (pair.draft / "README.md").read_text()


def test_training_and_serving_give_the_same_draft_logits(trained, monkeypatch):
    pair, _, _ = trained
    served, real = [], DFlashProposer.run_drafter
    monkeypatch.setattr(DFlashProposer, "run_drafter", lambda *arguments: served.append(real(*arguments)) or served[-1])
    (done,) = pair.engine(max_batch=1).generate(tiny.random_prompts([9]), PARAMS)

    spec, cpu = PairSpec.read(str(pair.target), str(pair.draft)), torch.device("cpu")
    drafter = first_weights(spec.draft, Source(str(pair.draft), "drafter"), 0, cpu)
    learner = Learner(spec.build(torch.float32, cpu).target, drafter, Team(cpu).accelerator, Speedups())
    tokens = np.array(done.prompt_token_ids + done.token_ids)
    example = Example(0, tokens, np.arange(len(tokens)) >= 9)
    batch = Pack([example.cut(7), example], 64, 6).batch(7 + 9 + np.cumsum([0, *done.emitted[:-1]]))
    got = drafter.logits(learner.target, learner.hidden(batch, learner.features(batch)))
    wanted = drafter.logits(learner.target, torch.stack(served[: len(done.emitted)])[:, 1:])
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.peer
def test_the_authors_package_loads_the_drafter_and_emits_the_same(trained, quick, windowed_pair, tmp_path):
    """The second drafter is a DFlash 2 that began in the `speculators` layout, with windows and few tokens."""
    first = converted(windowed_pair, tmp_path / "first", KEPT).draft
    second = train(**quick, init=first, architecture="dflash2", learning_rate=0.03, evaluations=1).drafter
    pairs, prompts = (trained[0], tiny.TinyPair(quick["model"], second)), tiny.random_prompts([5, 12, 40], seed=4)
    theirs = run_peer([PeerJob(own.target, own.draft, prompt, 32) for own in pairs for prompt in prompts])
    ours = [trace for own in pairs for trace in traces(own.engine().generate(prompts, PARAMS))]
    assert [result.trace for result in theirs] == ours


def test_the_folder_has_the_z_lab_layout(trained):
    pair, _, _ = trained
    config = tiny.read_config(pair.draft)
    assert config["dflash_config"] == {"block_size": 6, "mask_token_id": 11, "target_layer_ids": [0, 1, 2]}
    assert (config["block_size"], config["num_target_layers"], config["model_type"]) == (6, 3, "qwen3")
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"]
    tensors = load_file(pair.draft / WEIGHTS)
    assert {name: tuple(tensor.shape) for name, tensor in tensors.items()} == tiny._draft_shapes(config, 3)
    assert {tensor.dtype for tensor in tensors.values()} == {torch.bfloat16}
    assert str(pair.target.parent) not in (pair.draft / "README.md").read_text()


def test_init_starts_from_the_drafter(trained, quick):
    pair, _, _ = trained
    train(**quick | {"model": pair.target, "init": pair.draft, "raw": True, "learning_rate": 1e-9, "block_size": 3})
    torch.testing.assert_close(*(load_file(folder / WEIGHTS) for folder in (quick["out"], pair.draft)))
    with Engine(pair.target, draft=quick["out"], device="cpu") as engine:
        assert engine.block_size == 3


@pytest.mark.parametrize(
    "options",
    [{"loss": "decay", "gamma": 2}, {"dtype": "bfloat16"}, {"accumulate": 2}, {"seed": 1}, {"long_share": 1}],
    ids=lambda options: next(iter(options)),
)
def test_an_option_changes_the_weights(quick, tmp_path, options):
    train(**quick), train(**quick | options | {"out": tmp_path / "other"})
    first, second = (load_file(folder / WEIGHTS) for folder in (quick["out"], tmp_path / "other"))
    assert not first["fc.weight"].equal(second["fc.weight"])


def test_a_time_budget_ends_the_run(quick):
    lines = []
    result = train(**quick | {"steps": None, "seconds": 0.3, "log": lines.append})
    assert result.seconds >= 0.3
    assert lines[-1].startswith(f"step {result.steps} (100%)")


def test_the_command_trains_from_a_config_file_and_reports(cli, pair, letters, tmp_path):
    config = tmp_path / "recipe.yaml"
    config.write_text(
        "limit: 30\nmax_tokens: 12\nsteps: 4\nbatch_tokens: 64\ntaps: [0, 2]\nevaluations: 2\nout: made\n"
    )
    command = "train", "--config", config, "--model", pair.target, "--prompts", letters, "--device", "cpu"
    code, out, err = cli(*command)
    assert (code, out.startswith(f"drafter in {tmp_path / 'made'}: 4 steps")) == (0, True)
    assert "step 2 (50%)" in err
    assert "held-out acceptance length" in err
    weights = (tmp_path / "made" / WEIGHTS).read_bytes()
    for extra in ((), ("--resume",)):
        code, _, err = cli(*command, "--seed", 1, *extra)
        assert (code, "holds a finished drafter" in err) == (2, True)
    assert (tmp_path / "made" / WEIGHTS).read_bytes() == weights
    assert cli(*command, "--seed", 1, "--overwrite")[0] == 0
    assert (tmp_path / "made" / WEIGHTS).read_bytes() != weights
    assert cli("train", "--out", tmp_path)[::2] == (2, "error: --prompts is missing\n")


def test_the_command_has_a_flag_for_each_option():
    from dflash.cli.commands.train import COMMAND

    assert {flag.key for flag in COMMAND.flags} == set(run.TrainOptions.__annotations__)


def test_a_models_folder_is_never_overwritten(quick, tmp_path):
    target = shutil.copytree(quick["model"], tmp_path / "target")
    with pytest.raises(OptionError, match="no drafter's"):
        train(**quick | {"model": target, "out": target, "overwrite": True})


def test_two_runs_cannot_share_a_folder(quick):
    lock = try_lock(quick["out"] / "training" / "lock")
    with pytest.raises(OptionError, match="another run"):
        train(**quick)
    lock.release()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"step": 3}, OptionError, "did you mean 'steps'"),
        ({"steps": 0}, OptionError, "steps must be"),
        ({"seed": None}, OptionError, "seed must be"),
        ({"seconds": float("nan")}, OptionError, "seconds must be"),
        ({"dtype": "float16"}, OptionError, "dtype must be"),
        ({"gamma": 3}, OptionError, "gamma is for"),
        ({"taps": [3]}, OptionError, "target_layer_ids"),
        ({"heads": 3, "kv_heads": 2}, OptionError, "must divide"),
        ({"init": "x/y", "layers": 2}, OptionError, "leave out layers"),
        ({"init": "./absent"}, CheckpointError, "no such folder"),
        ({"out": ""}, OptionError, "out must be a folder"),
        ({"out": __file__}, OptionError, "cannot be written"),
        ({"answers": __file__}, OptionError, "cannot be written"),
        ({"held_out": 40}, OptionError, "leaves none"),
        ({"batch_tokens": 8, "limit": 1}, PromptError, "nothing to learn"),
    ],
)
def test_bad_input_is_refused_by_name(quick, options, error, message):
    with pytest.raises(error, match=message):
        train(**quick | options)


def test_a_target_without_a_template_points_to_raw(trained, quick):
    with pytest.raises(PromptError, match="--raw"):
        train(**quick | {"model": trained[0].target})
    assert not quick["out"].exists()


def test_one_prompt_is_enough_and_names_stay_text_in_the_card(quick, tmp_path):
    prompts = tmp_path / "a `b` <c>.jsonl"
    prompts.write_text(json.dumps({"prompt": "abc"}))
    assert train(**quick | {"prompts": prompts}).acceptance_length is None
    assert "`` a `b` <c>.jsonl ``" in (quick["out"] / "README.md").read_text()
