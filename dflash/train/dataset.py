"""Splits the answers, by prompt, into a training set and a held-out set."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from dflash.errors import OptionError, PromptError
from dflash.train.batches import Example


@dataclass(frozen=True)
class Dataset:
    training: list[Example]
    held_out: list[Example]  # greedy throughout
    left_out: int  # sequences with nothing to learn in their first `longest` tokens

    @classmethod
    def of(cls, examples: Sequence[Example], longest: int, held_out: int | None, by_default: int) -> "Dataset":
        """Holds out the first prompts, which are a fair sample because the examples come shuffled."""
        usable = [cut for example in examples if len((cut := example.cut(longest)).anchors)]
        if not usable:
            raise PromptError(
                f"there is nothing to learn from: no answer has two tokens within batch_tokens ({longest}) "
                "and the target's positions"
            )
        prompts = len({example.prompt for example in usable})
        if held_out is None:
            held_out = min(by_default, max(prompts // 10, 1)) if prompts > 1 else 0
        if held_out >= prompts:
            raise OptionError(f"held_out is {held_out}, which leaves none of {prompts} answered prompts to train on")
        chosen = set(list(dict.fromkeys(example.prompt for example in usable if not example.sampled))[:held_out])
        return cls(
            [example for example in usable if example.prompt not in chosen],
            [example for example in usable if example.prompt in chosen and not example.sampled],
            len(examples) - len(usable),
        )

    def figures(self) -> dict[str, int]:
        checksum = 0
        for example in self.training:
            checksum = zlib.crc32(example.tokens.data, checksum)
        return {
            "prompts": len({example.prompt for example in self.training}),
            "sequences": len(self.training),
            "tokens": sum(len(example.tokens) for example in self.training),
            "answer_tokens": sum(int(example.learned.sum()) for example in self.training),
            "longest": max(len(example.tokens) for example in self.training),
            "held_out": len({example.prompt for example in self.held_out}),
            "checksum": checksum,
        }
