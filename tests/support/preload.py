"""Imports what the ranks would each import, some of it only when a model first loads or runs."""

import gc
from contextlib import suppress
from importlib import import_module

gc.set_threshold(50_000)
for name in (
    *("dflash.cli.app", "dflash.cli.chat_session", "dflash.eval.doctor", "dflash.eval.local", "dflash.train"),
    *("pytest", "tests.support.families", "tests.support.oracles", "transformers.modeling_utils"),
):
    import_module(name)
for name in ("peft", "tests.serve.servers"):
    with suppress(ModuleNotFoundError):  # a GPU's environment may lack what these need
        import_module(name)
gc.freeze()  # or each rank's collector would touch, and so copy, every page of the server
