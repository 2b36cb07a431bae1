"""`dflash train`."""

from dflash.cli.command import Command, Given
from dflash.cli.eval_options import PROMPT_FILE_FLAGS
from dflash.cli.flags import INTEGER, NAME_OR_PATH, NUMBER, PATH, SWITCH, TEXT, Flag
from dflash.cli.options import ENGINE_FLAGS
from dflash.errors import OptionError
from dflash.parallel.environment import launched_rank

_FLAGS = (
    *(flag for flag in ENGINE_FLAGS if flag.key in ("model", "revision", "adapter", "device")),
    Flag("dtype", TEXT, "auto (default), float32 or bfloat16. The drafter's own weights train in float32."),
    Flag("prompts", NAME_OR_PATH, "A prompt file or a data set, as for eval."),
    *PROMPT_FILE_FLAGS,
    Flag("out", PATH, "The folder for the drafter."),
    Flag("resume", SWITCH, "Resume from the folder's checkpoint, if it has one."),
    Flag("overwrite", SWITCH, "Replace the drafter or the unfinished run in the folder."),
    Flag("limit", INTEGER, "Take only the first prompts."),
    Flag("raw", SWITCH, "Continue each prompt as it is, with no chat template."),
    Flag("thinking", SWITCH, "The chat template's thinking mode. Default: a known pair's, else the template's own."),
    Flag("max_tokens", INTEGER, "The most tokens in an answer. Default: 256."),
    Flag("answers_per_prompt", INTEGER, "The first is greedy; the others open with sampled tokens. Default: 1."),
    Flag("answers", PATH, "The folder for the answers, which runs can share. Default: OUT/training/answers."),
    Flag("answer_seconds", NUMBER, "Begin no answers after this time. 0 takes those on disk.", none_help="Write all."),
    Flag("answer_workers", INTEGER, "Processes that write answers on each device. Default: 1."),
    Flag("answers_only", SWITCH, "Stop when the answers are written."),
    Flag("max_batch", INTEGER, "Answers that each worker writes at once."),
    Flag("init", NAME_OR_PATH, "A drafter to adapt, in place of random weights; auto takes the known one."),
    Flag("init_revision", TEXT, "The branch, tag or commit of --init on the hub. Default: main."),
    Flag("architecture", TEXT, "dflash or dflash2, in z-lab's layout. Default: that of --init, else dflash."),
    Flag("selector_rank", INTEGER, "The width of a new DFlash 2's codebooks. Default: 256, or 128 for a small target."),
    Flag("block_size", INTEGER, "The anchor and its drafts. Default: 16, or that of --init."),
    Flag("layers", INTEGER, "The drafter's layers. Default: 5, or fewer for a shallow target."),
    Flag("intermediate_size", INTEGER, "The width of the drafter's MLP. Default: the target's."),
    Flag("heads", INTEGER, "The drafter's query heads. Default: the target's."),
    Flag("kv_heads", INTEGER, "The drafter's KV heads. Default: the target's."),
    Flag("head_dim", INTEGER, "The width of a head. Default: the target's."),
    Flag("rope_theta", NUMBER, "The drafter's RoPE base. Default: 1e6."),
    Flag("taps", INTEGER, "The target's layers that the drafter reads, such as 1,9,17. Default: five.", many=True),
    Flag("mask_token_id", INTEGER, "The token that fills a block. Default: one that text hardly holds."),
    Flag("loss", TEXT, "dpace (default) or decay."),
    Flag("gamma", NUMBER, "With decay, draft k weighs exp(-(k-1)/gamma). Default: 7 for a block of 16."),
    Flag("steps", INTEGER, "Optimizer steps. Default, without --seconds: six passes.", none_help="No limit of steps."),
    Flag("seconds", NUMBER, "Time for the steps, without the answers.", none_help="No limit of time."),
    Flag("batch_tokens", INTEGER, "Tokens in a batch; also the longest sequence."),
    Flag("batch_anchors", INTEGER, "Blocks in a batch."),
    Flag("accumulate", INTEGER, "Batches in a step, for each process. Default: 1."),
    Flag(
        "learning_rate",
        NUMBER,
        "The peak rate. Default: 1.44 over the target's width, and a fifth of that with --init.",
    ),
    Flag("weight_decay", NUMBER, "The optimizer's weight decay. Default: 0.1."),
    Flag("warmup", NUMBER, "The share of the budget in which the learning rate rises. Default: 0.02."),
    Flag("long_share", NUMBER, "The share of batches whose sequences are joined into long contexts. Default: 0.1."),
    Flag("seed", INTEGER, "Seeds the initial weights, the data order and the anchors. Default: 0."),
    Flag("held_out", INTEGER, "Prompts that are kept out of training, to measure acceptance on."),
    Flag("evaluations", INTEGER, "How many times the held-out prompts are measured. Default: 10."),
    Flag("checkpoint_seconds", NUMBER, "The time between checkpoints. Default: 300."),
    Flag("compile", SWITCH, "torch.compile for the drafter's layers and the loss. Default: on a GPU."),
    Flag("graph", SWITCH, "On a GPU, replay the target's pass as a CUDA graph. Default: on."),
    Flag("kernels", SWITCH, "On a GPU, use Triton for the attention of training. Default: on."),
)


def train(given: Given) -> None:
    """Train a drafter on the target's own answers to your prompts."""
    for key in ("prompts", "out"):
        if key not in given:
            raise OptionError(f"--{key} is missing")

    from dflash import train as training

    result = training.train(**given)
    if launched_rank():
        return
    if result.drafter is None:
        print(f"answers in {result.answers}")
        return
    length = result.acceptance_length
    measured = "" if length is None else f", held-out acceptance length {length:.3f}"
    print(f"drafter in {result.drafter}: {result.steps:,} steps, {result.seconds:,.0f} s{measured}")


COMMAND = Command(train, _FLAGS, on_ranks=False)
