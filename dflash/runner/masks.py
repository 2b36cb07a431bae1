"""The host's part of a pass in which some requests have a grammar: it fills their masks, and sends them up."""

import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from dflash.runner.transfer import stage
from dflash.sampling.masks import NO_MASK, DraftLinks, TokenMasks
from dflash.scheduler.request import Request

if TYPE_CHECKING:
    from dflash.grammar.matcher import Matcher

_MAX_THREADS = 8
_ROWS_FOR_A_THREAD = 24  # waking one for fewer masks takes longer than filling them


class MaskFiller:
    """With several ranks the first one's choices hold, so a request may have its grammar on that rank alone."""

    def __init__(self, masks: TokenMasks, device: torch.device) -> None:
        self._masks, self._device = masks, device
        self._matchers: dict[int, Matcher] = {}  # by slot
        self._threads = min(_MAX_THREADS, os.cpu_count() or 1)

    def admit(self, request: Request, slot: int) -> None:
        if request.grammar:
            self._matchers[slot] = request.grammar.matcher()
        else:
            self._matchers.pop(slot, None)

    def before_prefill(self, slots: list[int]) -> None:
        """Sends the masks of the first tokens, for the slots whose prompts end in this pass."""
        slots = [slot for slot in slots if slot in self._matchers]
        anchors = np.zeros((len(slots), 1), np.int64)
        self._send(*self._fill(slots, DraftLinks.of(anchors, anchors)))

    def during_forward(
        self, requests: Sequence[Request], drafts: "DraftDownload", unseen: Mapping[Request, list[int]]
    ) -> None:
        """Sends the masks of a decode step. The device drafts while the matchers catch up, and then runs the target.

        `unseen` holds the tokens of the pass before, which the scheduler has yet to take in.
        """
        own = {n: request for n, request in enumerate(requests) if request.grammar}
        slots = []
        for request in own.values():
            assert request.slot is not None
            matcher = self._matchers[request.slot]
            matcher.advance(request.tokens[matcher.tokens :] + unseen.get(request, []))
            slots.append(request.slot)
        tokens, parents = drafts.wait()[:, list(own)]
        filled = self._fill(slots, DraftLinks.of(np.ascontiguousarray(tokens), parents))
        if self._device.type != "cuda":
            self._send(*filled)
            return
        # The drafts have arrived, so every pass that read the last masks has ended, and the copy need not queue.
        with torch.cuda.stream(self._copy_stream):
            self._send(*filled)
        torch.cuda.current_stream(self._device).wait_stream(self._copy_stream)

    def _fill(self, slots: list[int], drafts: DraftLinks) -> tuple[Tensor, list[int]]:
        """Returns the masks, and each slot's first entry among them."""
        count, rows = drafts.tokens.shape
        is_pinned = self._device.type == "cuda"
        words = torch.empty(max(1, count) * rows, self._masks.width, dtype=torch.int32, pin_memory=is_pinned)
        by_request = words.numpy().reshape(-1, rows, self._masks.width)
        threads = max(1, min(self._threads, count, count * rows // _ROWS_FOR_A_THREAD))

        def fill_share(share: int) -> None:
            for number in range(share, count, threads):
                self._matchers[slots[number]].fill(by_request[number], drafts.of_request(number))

        others = [self._pool.submit(fill_share, share) for share in range(1, threads)]  # xgrammar releases the GIL
        fill_share(0)
        for other in others:
            other.result()
        first_entries = [NO_MASK] * len(self._masks.first_entries)
        for number, slot in enumerate(slots):
            first_entries[slot] = number * rows
        return words, first_entries

    def _send(self, words: Tensor, first_entries: list[int]) -> None:
        self._masks.words[: len(words)].copy_(words, non_blocking=True)
        self._masks.first_entries.copy_(stage(first_entries, self._device), non_blocking=True)

    @cached_property
    def _pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self._threads - 1, "dflash-masks")

    @cached_property
    def _copy_stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)


class DraftDownload:
    """The drafts' tokens and parents, `[2, requests, rows]`, on their way to the host."""

    def __init__(self, drafts: Tensor) -> None:
        self._drafts = drafts.to("cpu", non_blocking=True)
        self._arrived = torch.cuda.current_stream().record_event() if drafts.is_cuda else None

    def wait(self) -> np.ndarray:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._drafts.numpy()
