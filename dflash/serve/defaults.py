"""The sampling defaults: OpenAI's, then the target's `generation_config.json`, then the command's flags."""

from collections.abc import Mapping
from typing import Any

from dflash import checks
from dflash.errors import CheckpointError, OptionError
from dflash.models.loading.source import Source
from dflash.request import SamplingParams

FILE = "generation_config.json"

_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_OPTIONS = {name: name for name in _SAME_NAME} | {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
# These do not choose tokens. The engine reads `eos_token_id` itself.
_INCIDENTAL = ("transformers_version", "use_cache", "cache_implementation", "trust_remote_code", "chat_format")
_TOKEN_IDS = ("eos_token_id", "bos_token_id", "pad_token_id")
_OFF_AT_ONE = (
    *("num_beams", "num_beam_groups", "num_return_sequences"),
    *("typical_p", "length_penalty", "encoder_repetition_penalty", "guidance_scale"),
)


def sampling_defaults(source: Source, flags: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns keywords for `SamplingParams`, and the file's entries that the server does not apply."""
    config = source.json(FILE) if source.has(FILE) else {}
    config = {key: value for key, value in config.items() if value is not None}
    defaults: dict[str, Any] = {"temperature": 1.0}
    unapplied: dict[str, Any] = {}
    for key, value in config.items():
        try:
            if key == "do_sample":
                checks.flag(key, value)
            elif key not in _OPTIONS:
                if not _changes_nothing(key, value):
                    unapplied[key] = value
            elif (option := _OPTIONS[key]) not in flags:
                defaults[option] = 0 if (key, value) == ("top_k", -1) else value
                SamplingParams(**defaults)
        except OptionError as error:
            raise CheckpointError(f"{source.label}: {key} in {FILE} cannot be used: {error}") from None
    if config.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults | dict(flags), unapplied


def _changes_nothing(key: str, value: Any) -> bool:
    if key.startswith(("_", "output_", "return_")) or key in _INCIDENTAL + _TOKEN_IDS:
        return True
    return value == 1 if key in _OFF_AT_ONE else not value
