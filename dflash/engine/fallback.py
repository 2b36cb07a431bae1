"""What drafts for a target that `draft="auto"` knows no drafter for: its MTP head, or else lookup."""

import logging
from contextlib import suppress
from dataclasses import replace

from dflash.config import LOOKUP, MTP, EngineOptions
from dflash.errors import CheckpointError, NoDrafterError
from dflash.models.pair import PairSpec
from dflash.parallel.environment import launched_rank


def read_pair(options: EngineOptions) -> tuple[EngineOptions, PairSpec]:
    """Reads the pair's configs, and returns the options with whatever stands in for an unknown drafter.

    Whoever measures a drafter calls `PairSpec.from_options`, which asks for one.
    """
    try:
        return options, PairSpec.from_options(options)
    except NoDrafterError as unknown:
        with suppress(CheckpointError):  # its files lack the head, or hold none that can run
            if unknown.lists_mtp_head and options.draft_revision is None:
                return _read_with(replace(options, draft=MTP), "its own MTP head drafts")
        is_quantised = options.draft_quantization not in (None, "auto")
        if is_quantised or options.draft_revision or options.sampled_drafts or options.lookup is False:
            raise
    return _read_with(replace(options, draft=LOOKUP), "drafts are copied from the text")


def _read_with(options: EngineOptions, what_happens: str) -> tuple[EngineOptions, PairSpec]:
    spec = PairSpec.from_options(options)
    if launched_rank() == 0:
        logging.getLogger("dflash").warning(
            f"no drafter is known for {options.model}, so {what_happens} (draft={options.draft!r}); "
            "`dflash train` makes a drafter"
        )
    return options, spec
