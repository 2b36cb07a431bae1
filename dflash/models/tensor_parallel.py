"""Tensor parallelism. A rank's part of a model is the same module with fewer heads and narrower feed-forwards, and
with an all-reduce after each of those. The layers know nothing of it."""

from dataclasses import replace

from torch import Tensor, nn

from dflash.errors import OptionError
from dflash.models.drafters.dflash import Drafter
from dflash.models.drafters.mtp import MtpHead, MtpSpec
from dflash.models.drafters.spec import DraftSpec
from dflash.models.spec import ModelSpec
from dflash.models.target import Target
from dflash.ops.linear import sum_partials
from dflash.ops.sample import sample
from dflash.parallel.group import Group

_BRANCHES = ("self_attn", "linear_attn", "mlp")


def _obstacles(spec: ModelSpec, ranks: int) -> list[str]:
    """The sizes that cannot be divided. Where there are fewer key heads than ranks, several ranks hold each."""
    divided = {"attention heads": spec.heads, "feed-forward width": spec.intermediate_size}
    shared = {"K/V heads": spec.kv_heads}
    if spec.delta:
        divided["DeltaNet value heads"], shared["DeltaNet key heads"] = spec.delta.value_heads, spec.delta.key_heads
    if spec.experts:
        divided |= {"experts' width": spec.experts.width, "shared expert's width": spec.experts.shared_width}
    sizes = divided | {name: size for name, size in shared.items() if ranks % size}
    return [f"{name} ({size})" for name, size in sizes.items() if size % ranks]


def target_part(spec: ModelSpec, ranks: int) -> ModelSpec:
    if obstacles := _obstacles(spec, ranks):
        possible = [str(count) for count in range(1, spec.heads + 1) if not _obstacles(spec, count)]
        raise OptionError(
            f"tensor_parallel={ranks} does not divide the target's {' or '.join(obstacles)}; "
            f"it can be {', '.join(possible)}"
        )
    delta, experts = spec.delta, spec.experts
    if delta:
        delta = replace(delta, key_heads=max(1, delta.key_heads // ranks), value_heads=delta.value_heads // ranks)
    if experts:
        experts = replace(experts, width=experts.width // ranks, shared_width=experts.shared_width // ranks)
    heads, kv_heads, width = spec.heads // ranks, max(1, spec.kv_heads // ranks), spec.intermediate_size // ranks
    return replace(spec, heads=heads, kv_heads=kv_heads, intermediate_size=width, delta=delta, experts=experts)


def draft_part(spec: DraftSpec, ranks: int) -> DraftSpec:
    """Returns a rank's part of the drafter, or all of it if its sizes do not divide."""
    return spec if _obstacles(spec.stack, ranks) else replace(spec, stack=target_part(spec.stack, ranks))


def _all_reduce_branches(layers: nn.ModuleList, ranks: Group) -> None:
    def add_up(branch: nn.Module, inputs: object, partials: Tensor) -> Tensor:
        return ranks.all_reduce(sum_partials(partials))[None]

    for layer in layers:
        for branch in filter(None, (getattr(layer, name, None) for name in _BRANCHES)):
            branch.register_forward_hook(add_up)


class ShardedTarget(Target):
    """Each rank holds as many rows of the embedding and the head. Rows past the vocabulary's end are zeros."""

    def __init__(self, whole: ModelSpec, ranks: Group) -> None:
        part = target_part(whole, ranks.size)
        super().__init__(replace(part, vocab_size=-(-whole.vocab_size // ranks.size)))
        self.spec, self._ranks = part, ranks
        _all_reduce_branches(self.layers, ranks)

    def embed(self, tokens: Tensor) -> Tensor:
        rows = self.embed_tokens.outputs
        mine = tokens // rows == self._ranks.rank
        return self._ranks.all_reduce(self.embed_tokens.look_up(tokens % rows).where(mine[:, None], 0))

    def logits(self, hidden: Tensor, batch_invariant: bool = False) -> Tensor:
        """All-gathers the whole vocabulary, so that every sampler and every drafter sees what one process would."""
        parts = self._ranks.all_gather(super().logits(hidden, batch_invariant))
        return parts.transpose(0, 1).flatten(1)[:, : self.spec.vocab_size].contiguous()

    def argmax(self, hidden: Tensor, batch_invariant: bool = False) -> Tensor:
        return sample(self.logits(hidden, batch_invariant), None)


def sharded_drafter(whole: DraftSpec, ranks: Group) -> Drafter | MtpHead:
    """Builds a rank's part of the drafter, which for a rank alone is all of it. Only its layers are divided."""
    part = draft_part(whole, ranks.size)
    drafter = MtpHead(part) if isinstance(part, MtpSpec) else Drafter(part)
    if not ranks.alone and not _obstacles(whole.stack, ranks.size):
        _all_reduce_branches(drafter.layers, ranks)
    return drafter
