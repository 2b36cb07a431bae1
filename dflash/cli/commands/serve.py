"""`dflash serve`."""

import os
from contextlib import nullcontext
from importlib.util import find_spec

from dflash.cli.command import Command, Given
from dflash.cli.flags import INTEGER, NUMBER, PATH, SWITCH, TEXT, Flag
from dflash.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS, engine_options, fields_of, sampling_params
from dflash.cli.ranks import together
from dflash.errors import DFlashError, OptionError
from dflash.parallel.environment import launched_rank, launched_ranks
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
    Flag("parse_reasoning", SWITCH, "Give every chat's reasoning as reasoning_content, and not inside content."),
    Flag(
        "allow_origin", TEXT, "A web origin whose pages may call the server (CORS), or *. Can be repeated.", many=True
    ),
    Flag("log_traffic", PATH, "Append each request's prompt to this JSONL file, which only its owner can read."),
    *ENGINE_FLAGS,
    *(
        Flag(flag.key, flag.kind, "For requests that leave it out, in place of generation_config.json's.")
        for flag in SAMPLING_FLAGS
        if flag.key in ("max_tokens", *_DEFAULTS)
    ),
)


def serve(given: Given) -> int:
    """Serve the OpenAI API, with acceptance metrics for Prometheus."""
    engine = engine_options(given)
    if (launched := launched_ranks()) > engine.ranks:
        raise OptionError(
            f"serve runs one engine, and {launched} ranks were launched where it uses {engine.ranks}; "
            "set --tensor-parallel or --context-parallel to use them all, or start a server for each replica"
        )
    fallbacks = {"served_model_name": engine.model, "api_key": os.environ.get(KEY_VARIABLE)}
    options = ServeOptions(**fields_of(ServeOptions, fallbacks | given))
    sampling_params(given)
    if missing := [name for name in ("fastapi", "pydantic", "uvicorn", "prometheus_client") if find_spec(name) is None]:
        raise DFlashError(f"serve needs {', '.join(missing)}: pip install 'dflash-engine[serve]'")

    from dflash.serve import server, traffic

    if log := options.log_traffic:
        together(lambda: None if launched_rank() else traffic.check_log(log))
    # The port comes before the weights, so that one in use shows at once.
    with together(lambda: nullcontext() if launched_rank() else server.bind(options)) as listener:
        return 0 if server.serve(engine, options, fields_of(SamplingParams, given), listener) else 1


COMMAND = Command(serve, _FLAGS)
