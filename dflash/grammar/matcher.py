"""Follows one answer through its grammar, and fills the masks of its drafts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from xgrammar import BatchGrammarMatcher, CompiledGrammar, GrammarMatcher

from dflash.sampling.masks import ALL_TOKENS, DraftLinks, mask_words


@dataclass(frozen=True)
class RequestGrammar:
    compiled: CompiledGrammar
    end_ids: frozenset[int]  # one of these follows the grammar's text
    goes_past_the_end: bool  # as under `ignore_eos`; what comes then is free

    def matcher(self) -> "Matcher":
        return Matcher(self)

    def has_dead_end_after(self, tokens: Sequence[int]) -> bool:
        """Tells whether the grammar then wants text that no token of the target spells."""
        matcher, mask = Matcher(self), np.empty((1, mask_words(self.compiled.tokenizer_info.vocab_size)), np.int32)
        matcher.advance(tokens)
        matcher.fill(mask, DraftLinks(np.array([0]), np.array([-1]), np.array([-1])))
        return not mask.any()


class Matcher:
    """Its state follows from the answer's tokens alone, so a request that resumes gets a new one."""

    def __init__(self, grammar: RequestGrammar) -> None:
        self.tokens = 0  # of the answer, that it has taken in
        self._matcher = GrammarMatcher(grammar.compiled, override_stop_tokens=sorted(grammar.end_ids))
        self._end_ids, self._goes_past_the_end = grammar.end_ids, grammar.goes_past_the_end
        self._has_ended = False

    def advance(self, tokens: Sequence[int]) -> None:
        """Takes in the answer's next tokens. A negative one ends the answer with an error."""
        self.tokens += len(tokens)
        end = next((at for at, token in enumerate(tokens) if token < 0 or token in self._end_ids), None)
        text = [] if self._has_ended else list(tokens[:end])
        if not all(BatchGrammarMatcher.batch_accept_token([self._matcher] * len(text), text)):
            raise RuntimeError("the sampler chose a token that the grammar does not allow")
        self._has_ended |= end is not None

    def fill(self, masks: np.ndarray, drafts: DraftLinks) -> None:
        """Writes the tokens that may follow each row into `masks` `[rows, words]`.

        A draft that its parent's mask forbids cannot be accepted, so the masks at and below it may hold anything.
        """
        if self._has_ended or self._goes_past_the_end:
            masks.fill(ALL_TOKENS)
        if self._has_ended:
            return
        self._matcher.traverse_draft_tree(drafts.children, drafts.siblings, drafts.tokens, masks)
        if self._goes_past_the_end:
            masks[1:][np.isin(drafts.tokens[1:], list(self._end_ids))] = ALL_TOKENS
