"""Small tokenizers of the kinds that targets have. Each has merged words, and can write any character."""

import json

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from tests.support import tiny

SIZE = 300  # of a target for them, which is padded beyond each vocabulary
SPECIAL = "<s>", "</s>", "<|im_start|>", "<|im_end|>"
# Mistral's: it writes the space before an answer itself, and does not trim.
INST_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}"
)


def byte_level():
    space = "\u0120"
    merges = [(space, "a"), ("a", "b"), (space + "a", "b"), (space, space), ("\u00e6", "\u00b5")]  # last: 2/3 of 海
    backend = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), merges)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return _finished(backend, tiny.TEMPLATE)


def llama2():
    """As it was published: every run of text between special tokens gets a space before it."""
    backend = _byte_fallback()
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return _finished(backend, INST_TEMPLATE)


def metaspace():
    """As `transformers` builds it today: only the first run gets a space."""
    backend = _byte_fallback()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return _finished(backend, INST_TEMPLATE)


KINDS = byte_level, llama2, metaspace


def write_pair(folder, kind):
    target = tiny.write_target(folder / "target", vocab_size=SIZE)
    kind().save_pretrained(target)
    return tiny.TinyPair(target, tiny.write_drafter(folder / "draft", target))


def write_sentencepiece_pair(folder):
    """The target has a `tokenizer.model` that is trained here as Llama 2's was, and no `tokenizer.json`."""
    import sentencepiece

    target = tiny.write_target(folder / "target", "llama", vocab_size=SIZE)
    with (target / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["a ab  bé ab", "ab a b é ba"] * 4),
            model_writer=file,
            model_type="bpe",
            vocab_size=272,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": INST_TEMPLATE}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "legacy": False}
    (target / "tokenizer_config.json").write_text(json.dumps(config))
    return tiny.TinyPair(target, tiny.write_drafter(folder / "draft", target))


def _bpe(letters, merges, **keys):
    words = [*letters, *map("".join, merges)]
    return Tokenizer(models.BPE({word: token for token, word in enumerate(words)}, merges, **keys))


def _byte_fallback():
    letters = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁abé<>"]
    backend = _bpe(letters, [("▁", "a"), ("a", "b"), ("▁a", "b"), ("▁", "▁"), ("▁", "é")], byte_fallback=True)
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    backend.decoder = decoders.Sequence(list(steps))
    return backend


def _finished(backend, template):
    backend.add_special_tokens(list(SPECIAL))
    backend.add_tokens([AddedToken(tag, normalized=False) for tag in ("<think>", "</think>", "<tool_call>")])
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", backend.token_to_id("<s>"))])
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template)
