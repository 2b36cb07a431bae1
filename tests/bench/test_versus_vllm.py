"""The comparison with vLLM, as far as it runs without vLLM."""

import json
import os
import runpy
import sys
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from tests.support.tiny import read_config

SCRIPTS = Path(__file__).parents[2] / "scripts"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setattr(sys, "path", [str(SCRIPTS), *sys.path])
    return runpy.run_path(SCRIPTS / "versus_vllm.py")


def test_a_step_is_timed_by_its_count_and_not_by_the_tokens(script, monkeypatch):
    from versus import jobs

    clock = SimpleNamespace(now=0.0, sleep=lambda _: None)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(jobs, "time", clock)

    def answer(prompts, tokens):
        clock.now += 0.3 + 0.005 * (tokens[0] // 4)
        return [count // 4 for count in tokens]

    assert jobs.Step(2, 10).take(answer, 100) == pytest.approx(5)


def test_a_ratio_above_one_means_that_ours_is_faster(script):
    from versus.jobs import FirstToken, Job, Ragged

    job = Job("qwen3-4b", 1, 1, (FirstToken(8), Ragged(3)))
    values = [{"Ours": 10, "FP8 drafter": 8, "vLLM": 12}, {"Ours": 5000, "vLLM": 4000}]
    figures = [
        {"job": "a", "measure": str(measure), "column": column, "value": value}
        for measure, row in zip(job.measures, values, strict=True)
        for column, value in row.items()
    ]
    assert script["Results"]("card", [], figures).as_markdown({"a": job}).splitlines()[-2:] == [
        "| a | first token after 8 (ms) | 10.00 | 8.00 | 12.00 | 1.20 | 1.50 |",
        "| a | 3 ragged requests (tokens/s) | 5,000 |  | 4,000 | 1.25 |  |",
    ]


def test_all_jobs_take_three_rounds_on_a_card_of_80_gb(script, tmp_path):
    rounds = script["rounds"](script["JOBS"], tmp_path, 0.95 * 79 * 2**30)
    assert [[order.engine for _, order in orders] for orders in rounds] == [
        ["vLLM"] * 4,
        ["vLLM", "Ours", "Ours"],
        ["Ours"] * 3,
    ]


@pytest.mark.parametrize(
    ("packages", "given", "libraries", "turned_off"),
    [
        ([], {}, "without FlashInfer and without DeepGEMM", {"VLLM_USE_FLASHINFER_SAMPLER", "VLLM_USE_DEEP_GEMM"}),
        (["flashinfer", "vllm/third_party/deep_gemm"], {}, "with FlashInfer and with DeepGEMM", set()),
        (["deep_gemm"], {}, "without FlashInfer and with DeepGEMM", {"VLLM_USE_FLASHINFER_SAMPLER"}),
        (["flashinfer", "deep_gemm"], {"VLLM_USE_DEEP_GEMM": "0"}, "with FlashInfer and without DeepGEMM", set()),
    ],
)
def test_vllm_keeps_the_libraries_that_it_has(script, tmp_path, monkeypatch, packages, given, libraries, turned_off):
    from versus import jobs, order, vllm_side

    for package in ("vllm", *packages):
        (tmp_path / package).mkdir(parents=True)
        (tmp_path / package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    vllm = Mock(__version__="0.26.0", __spec__=find_spec("vllm"))
    monkeypatch.setitem(sys.modules, "vllm", vllm)
    monkeypatch.setattr(os, "environ", dict(given))
    hybrid = order.Order(order.VLLM, jobs.JOBS["qwen3.5-4b"], *script["shape_configs"]("qwen3.5-4b"), tmp_path)
    vllm_side.vllm_engine(hybrid)
    assert hybrid.reports()[0]["version"].startswith(f"vLLM 0.26.0 {libraries},")
    assert {name for name, value in os.environ.items() if value == "0"} == turned_off | set(given)
    assert ("gdn_prefill_backend" in vllm.LLM.call_args.kwargs) == ("flashinfer" not in packages)


def test_a_process_that_dies_does_not_lose_the_figures_of_another(script, pair, tmp_path, monkeypatch, capsys):
    from versus.jobs import FirstToken, Job, Ragged, Step

    configs = tuple(read_config(folder) | {"max_position_embeddings": 16384} for folder in (pair.target, pair.draft))
    monkeypatch.setitem(script["compare"].__globals__, "shape_configs", lambda _: configs)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho there is no vllm\nexit 3\n")
    python.chmod(0o755)
    job = Job("tiny", 2, 0.02, (Step(2, 9, (2, 20)), FirstToken(9), Ragged(3, (4, 9), (2, 5))))
    file = tmp_path / "figures.json"
    given = Namespace(jobs={"tiny": job}, vllm_python=python, json=file, logs=None, start_limit=150, turn_limit=40)
    assert script["compare"](given, "a CPU", float("inf")) == 1
    kept, (out, err) = json.loads(file.read_text()), capsys.readouterr()
    expected = [(column, str(measure)) for column in ("Ours", "FP8 drafter") for measure in job.measures]
    assert [(figure["column"], figure["measure"]) for figure in kept["figures"]] == expected
    assert kept["notes"] == ["vLLM on tiny exited with code 3."]
    assert (out.count("| tiny |"), "    there is no vllm" in err) == (3, True)
