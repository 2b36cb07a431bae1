"""The flags that commands share: one for each keyword of `Engine` and each field of `SamplingParams`."""

from dataclasses import fields
from typing import Any

from dflash.cli.command import Given
from dflash.cli.flags import INTEGER, NAME_OR_PATH, NUMBER, SWITCH, TEXT, Flag
from dflash.config import DEFAULT_TARGET, EngineOptions, KvCacheConfig
from dflash.request import SamplingParams

ENGINE_FLAGS = (
    Flag("model", NAME_OR_PATH, f"The target: a hub id or a folder. Default: {DEFAULT_TARGET}."),
    Flag("draft", NAME_OR_PATH, "The drafter: a hub id, a folder, or auto (default).", none_help="Decode plainly."),
    Flag("device", TEXT, "auto (default), cpu, cuda or cuda:N."),
    Flag("dtype", TEXT, "auto (default), float32, bfloat16 or float16."),
    Flag("max_batch", INTEGER, "Requests that run at once."),
    Flag("max_seq_len", INTEGER, "The most tokens in a prompt and its answer together."),
    Flag("block_size", INTEGER, "The anchor and its drafts. Default: the drafter's own."),
    Flag("speculation", TEXT, "auto, chain or tree."),
    Flag("tree_size", INTEGER, "Rows verified for each request with a tree."),
    Flag("max_prefill_tokens", INTEGER, "The most prompt tokens in one forward pass."),
    Flag("deterministic", SWITCH, "The same bits whatever the batch and the drafter."),
    Flag("tensor_parallel", INTEGER, "Ranks that share the weights."),
    Flag("context_parallel", INTEGER, "Ranks that share the target's K/V."),
    Flag("max_bytes", INTEGER, "The size of all pools together."),
    Flag("page_size", INTEGER, "Tokens in a unit of allocation."),
    Flag("kernel_page_size", INTEGER, "Tokens in an entry of the page table; it divides the page size."),
    Flag("pool_ratio", NUMBER, "Each pool's share of the bytes, such as 0.8,0.2.", many=True),
    Flag("avg_seq_len", INTEGER, "The typical length of a request, for sizing the pools."),
    Flag("interleave", INTEGER, "With --context-parallel, the tokens in a row that one rank holds. Default: 1."),
    Flag("prefix_caching", SWITCH, "Reuse the K/V of a prefix that was seen before."),
)

SAMPLING_FLAGS = (
    Flag("max_tokens", INTEGER, f"The most tokens in an answer. Default: {SamplingParams.max_tokens}."),
    Flag("temperature", NUMBER, "0 (default) is greedy."),
    Flag("top_k", INTEGER, "Keep this many of the likeliest tokens; 0 (default) keeps all."),
    Flag("top_p", NUMBER, "Keep the likeliest tokens up to this total probability."),
    Flag("min_p", NUMBER, "Drop tokens below this share of the likeliest one's probability."),
    Flag("seed", INTEGER, "Makes a sampled answer repeatable."),
    Flag("stop", TEXT, "End before this text. Can be repeated.", many=True),
    Flag("stop_token_ids", INTEGER, "End at any of these tokens, such as 2,7.", many=True),
    Flag("ignore_eos", SWITCH, "Go on past the end-of-sequence token."),
    Flag("repetition_penalty", NUMBER, "Divides the logits of tokens that occurred; 1 is off."),
    Flag("presence_penalty", NUMBER, "Lowers the logits of tokens in the answer so far; 0 is off."),
    Flag("frequency_penalty", NUMBER, "The same, for each time they occurred."),
)


def fields_of(options: type, given: Given) -> dict[str, Any]:
    """The part of `given` that the dataclass `options` takes."""
    return {option.name: given[option.name] for option in fields(options) if option.name in given}


def engine_options(given: Given, **defaults: Any) -> EngineOptions:
    """`defaults` are the command's own, where they differ from the engine's."""
    cache = KvCacheConfig(**fields_of(KvCacheConfig, given))
    return EngineOptions(**fields_of(EngineOptions, defaults | given), kv_cache=cache)


def sampling_params(given: Given) -> SamplingParams:
    return SamplingParams(**fields_of(SamplingParams, given))
