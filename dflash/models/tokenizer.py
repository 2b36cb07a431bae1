"""Between text and token ids."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from dflash.checks import is_integer
from dflash.errors import CheckpointError, OptionError, PromptError
from dflash.models.loading.source import Source
from dflash.models.token_bytes import TokenBytes
from dflash.request import SamplingParams

Conversation = Sequence[Mapping[str, Any]]

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_COMPANIONS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
)
# These would make `apply_chat_template` return something other than the whole prompt, as text.
_NOT_FOR_TEMPLATES = (
    "conversation",
    "tokenize",
    "truncation",
    "max_length",
    "padding",
    "return_tensors",
    "return_dict",
)
# A template passes over what it does not know, so these would be ignored.
_SAMPLING = ("sampling_params", "max_new_tokens", *(option.name for option in fields(SamplingParams)))


class Tokenizer:
    """The target's tokenizer and its end-of-sequence ids. Without tokenizer files, only token ids work."""

    def __init__(self, backend: Any = None, eos_ids: frozenset[int] = frozenset()) -> None:
        self.backend = backend
        self.eos_ids = eos_ids
        self.token_bytes = TokenBytes(backend)
        if backend is not None:
            backend.encode("")  # a first call may change the backend's settings; after it, threads can share it

    @classmethod
    def load(cls, source: Source) -> "Tokenizer":
        backend = _load_backend(source) if any(source.has(file) for file in _VOCABULARIES) else None
        ids = [] if backend is None or backend.eos_token_id is None else [backend.eos_token_id]
        for file in filter(source.has, ("config.json", "generation_config.json")):
            config = source.json(file)
            for keys in (config, config.get("text_config")):
                value = keys.get("eos_token_id") if isinstance(keys, dict) else None
                ids += value if isinstance(value, list) else [] if value is None else [value]
                if not all(is_integer(token) for token in ids):
                    raise CheckpointError(f"{source.label}: eos_token_id in {file} is {value!r}, not token ids")
        return cls(backend, frozenset(ids))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        self._require_backend()
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise PromptError(f"the prompt is not valid Unicode at character {error.start}") from None
        return self.backend.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def encode_chat(self, conversation: Conversation, **template_kwargs: Any) -> list[int]:
        return self.encode(self.render_chat(conversation, **template_kwargs), add_special_tokens=False)

    def render_chat(self, conversation: Conversation, **template_kwargs: Any) -> str:
        _check_conversation(conversation)
        self._require_backend()
        if not (self.backend.chat_template or template_kwargs.get("chat_template")):
            raise PromptError("the target has no chat template; give it raw text (generate, or --raw)")
        for key in template_kwargs:
            if key in _NOT_FOR_TEMPLATES + _SAMPLING:
                hint = "; pass a SamplingParams as params" * (key in _SAMPLING)
                raise OptionError(f"{key} is not an argument for the chat template{hint}")
        template_kwargs.setdefault("add_generation_prompt", not template_kwargs.get("continue_final_message"))
        try:
            return self.backend.apply_chat_template([dict(m) for m in conversation], tokenize=False, **template_kwargs)
        except Exception as error:  # a template may raise anything
            raise PromptError(f"the chat template refused the conversation: {error}") from None

    def decode(self, ids: Sequence[int]) -> str:
        if self.backend is None:
            return ""
        return self.backend.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _require_backend(self) -> None:
        if self.backend is None:
            raise PromptError("the target has no tokenizer, so a prompt must be a list of token ids")


def _load_backend(source: Source) -> Any:
    present = list(filter(source.has, _COMPANIONS))  # fetches them
    if "tokenizer_config.json" in present and source.json("tokenizer_config.json").get("auto_map"):
        raise CheckpointError(
            f"{source.label}: tokenizer_config.json asks for remote code (auto_map), which never runs"
        )
    keys = source.json("config.json")
    try:
        # The family and the name choose the tokenizer's class.
        config = AutoConfig.for_model(
            keys["model_type"], name_or_path=source.name, tokenizer_class=keys.get("tokenizer_class")
        )
        return AutoTokenizer.from_pretrained(
            source.folder, config=config, trust_remote_code=False, local_files_only=True
        )
    except Exception as error:  # the readers behind it raise many kinds
        raise CheckpointError(f"{source.label}: its tokenizer does not load: {' '.join(str(error).split())}") from None


def _check_conversation(conversation: Any) -> None:
    if isinstance(conversation, str) or not isinstance(conversation, Sequence) or not conversation:
        raise PromptError(f"a conversation must be a list of messages that is not empty, not {conversation!r:.80}")
    for number, message in enumerate(conversation, 1):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise PromptError(f"message {number} must be a dict with a role and a content, not {message!r:.80}")
        if not isinstance(message.get("content"), str) and not message.get("tool_calls"):
            raise PromptError(f"the content of message {number} must be text, not {message.get('content')!r:.80}")
