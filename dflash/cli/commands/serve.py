"""`dflash serve`."""

import os
from importlib.util import find_spec

from dflash.cli.command import Command, Given
from dflash.cli.flags import INTEGER, NUMBER, SWITCH, TEXT, Flag
from dflash.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS, engine_options, fields_of, sampling_params
from dflash.errors import DFlashError, OptionError
from dflash.request import SamplingParams
from dflash.serve.options import KEY_VARIABLE, ServeOptions

_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_FLAGS = (
    Flag("host", TEXT, f"The address to listen on. Default: {ServeOptions.host}."),
    Flag("port", INTEGER, f"Default: {ServeOptions.port}; 0 takes a free one."),
    Flag("api_key", TEXT, f"The key that /v1 asks for. Default: {KEY_VARIABLE}, or none."),
    Flag("served_model_name", TEXT, "The model's name for clients. Default: --model."),
    Flag("max_queue", INTEGER, f"Choices that may wait beyond --max-batch. Default: {ServeOptions.max_queue}."),
    Flag("max_body_bytes", INTEGER, f"The largest request. Default: {ServeOptions.max_body_bytes}."),
    Flag("drain_seconds", NUMBER, f"How long requests may run after SIGTERM. Default: {ServeOptions.drain_seconds:g}."),
    Flag("thinking", SWITCH, "The chat template's thinking mode, where a request sets none."),
    *ENGINE_FLAGS,
    *(
        Flag(flag.key, flag.kind, "For requests that leave it out, in place of generation_config.json's.")
        for flag in SAMPLING_FLAGS
        if flag.key in ("max_tokens", *_DEFAULTS)
    ),
)


def serve(given: Given) -> int:
    """Serve the OpenAI API, with acceptance metrics for Prometheus."""
    for name in ("tensor_parallel", "context_parallel"):
        if given.get(name, 1) > 1:
            raise OptionError(f"serve runs on one rank, so {name} above 1 is not supported")
    if (ranks := os.environ.get("WORLD_SIZE") or "1") != "1":
        raise OptionError(f"serve runs on one rank, but WORLD_SIZE is {ranks}; start it without torchrun")
    engine = engine_options(given)
    fallbacks = {"served_model_name": engine.model, "api_key": os.environ.get(KEY_VARIABLE)}
    options = ServeOptions(**fields_of(ServeOptions, fallbacks | given))
    sampling_params(given)
    if missing := [name for name in ("fastapi", "uvicorn", "prometheus_client") if find_spec(name) is None]:
        raise DFlashError(f"serve needs {', '.join(missing)}: pip install 'dflash-engine[serve]'")

    from dflash.serve import server

    return 0 if server.serve(engine, options, fields_of(SamplingParams, given)) else 1


COMMAND = Command(serve, _FLAGS, on_ranks=False)
