"""`datasets` takes a folder before a hub id of the same name, so folders stand in for the hub here."""

import json
import sys
from pathlib import Path

import pytest

from dflash import OptionError, PromptError
from dflash.prompts import PromptRecord, load_prompts

datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def publish(name, **configs):
    """Each config maps its splits to their rows."""
    folder, card = Path(name), []
    folder.mkdir(parents=True)
    for config, splits in configs.items():
        for split, rows in splits.items():
            (folder / f"{config}-{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        files = [{"split": split, "path": f"{config}-{split}.jsonl"} for split in splits]
        card.append({"config_name": config, "data_files": files})
    (folder / "README.md").write_text(f"---\nconfigs: {json.dumps(card)}\n---\n")


def record(id, content, **more):
    return PromptRecord(id, ({"role": "user", "content": content},), **more)


STEPS = "\nPlease reason step by step, and put your final answer within \\boxed{}."
SOLVE = "Write a solution to the following problem and make sure that it passes the tests:\n```python\n{x}\n```"


@pytest.mark.parametrize(
    ("name", "place", "row", "expected"),
    [
        ("gsm8k", "openai/gsm8k main test", {"question": "{x}"}, record("1", "{x}" + STEPS)),
        (
            "MATH-500",
            "HuggingFaceH4/MATH-500 default test",
            {"problem": "p", "subject": "Algebra", "unique_id": "u"},
            record("u", "p" + STEPS, category="Algebra"),
        ),
        (
            "humaneval",
            "openai/openai_humaneval default test",
            {"prompt": "{x}", "task_id": "H/0"},
            record("H/0", SOLVE),
        ),
        ("mbpp", "google-research-datasets/mbpp sanitized test", {"prompt": "p", "task_id": 11}, record("11", "p")),
        (
            "mt-bench",
            "HuggingFaceH4/mt_bench_prompts default train",
            {"prompt": ["a", "b"], "category": "writing", "prompt_id": 4},
            record("4", "a", follow_ups=("b",), category="writing"),
        ),
    ],
)
def test_named_sets_have_the_papers_split_and_wording(name, place, row, expected):
    path, config, split = place.split()
    publish(path, **{config: {"validation": [row, row], split: [row]}})
    assert load_prompts(name, all_turns=True) == [expected]


def test_a_name_selects_config_split_and_column():
    def rows(label):
        return [{"id": "same", "prompt": f"{label} {number}", "other": "o"} for number in range(3)]

    publish("me/set", en={"train": rows("train"), "test": rows("test")}, fr={"a": rows("a"), "b": rows("b")})
    assert load_prompts("me/set:en", limit=2) == [record("same", "test 0"), record("same#2", "test 1")]
    assert load_prompts("me/set:fr:b", limit=1) == [record("same", "b 0")]
    assert load_prompts("me/set:en::other", limit=1) == [record("same", "o")]
    for name, message in {
        "me/set": "does not load.*'en', 'fr'",
        "me/set:fr": "has the splits a, b; choose one as in me/set:fr:a",
        "me/set:en:dev": "has the splits train, test",
        "me/set:en:test:text": "no column text, only id, prompt, other",
        "me/absent": "the data set me/absent does not load",
    }.items():
        with pytest.raises(PromptError, match=message):
            load_prompts(name)


def test_folders_of_parquet_and_from_save_to_disk(tmp_path):
    data = datasets.Dataset.from_list([{"messages": [{"role": "user", "content": "007"}]}])
    data.save_to_disk("saved")
    data.to_parquet("parquet/train.parquet")
    assert load_prompts("saved") == load_prompts(tmp_path / "parquet") == [record("1", "007")]


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(PromptError, match=r"gsm8k needs .* 'dflash-engine\[eval\]'"):
        load_prompts("gsm8k")


def test_a_data_set_is_read_whole_like_a_file(caplog):
    publish("me/set", default={"train": [{"instruction": "q", "context": "c", "hint": "h", "response": "r"}]})
    assert load_prompts("me/set") == [record("1", "c\n\nq")]
    assert "the data set me/set: the text in 'hint' is not used" in caplog.text
    assert load_prompts("me/set", prompt_format="{hint}: {instruction}") == [record("1", "h: q")]
    with pytest.raises(OptionError, match="names a column, and so does prompt_format"):
        load_prompts("me/set:::hint", prompt_format="{hint}")


def test_prompt_format_replaces_a_named_sets_wording(caplog):
    row = {"prompt": "p", "test": "t", "entry_point": "e"}
    publish("openai/openai_humaneval", default={"test": [row]})
    assert load_prompts("humaneval", prompt_format="{prompt} {test}") == [record("1", "p t")]
    assert "is not used" not in caplog.text
