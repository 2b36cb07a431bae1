"""What drafts for a target that `draft="auto"` knows no drafter for."""

import logging
from dataclasses import replace

from dflash.config import LOOKUP, EngineOptions
from dflash.errors import NoDrafterError
from dflash.models.pair import PairSpec
from dflash.parallel.environment import launched_rank


def read_pair(options: EngineOptions) -> tuple[EngineOptions, PairSpec]:
    """Reads the pair's configs, and returns the options with whatever stands in for an unknown drafter.

    Whoever measures a drafter calls `PairSpec.from_options`, which asks for one.
    """
    try:
        return options, PairSpec.from_options(options)
    except NoDrafterError:
        needs_a_model = options.draft_revision or options.draft_quantization not in (None, "auto")
        if needs_a_model or options.lookup is False:
            raise
    if launched_rank() == 0:
        logging.getLogger("dflash").warning(
            f"no drafter is known for {options.model}, so drafts are copied from the text (draft='lookup'); "
            "`dflash train` makes a drafter"
        )
    options = replace(options, draft=LOOKUP)
    return options, PairSpec.from_options(options)
