"""GPUs that the kernels cannot serve. Only torch's answers about the card are stood in for."""

import logging
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from dflash import OptionError, SamplingParams
from dflash.config import EngineOptions
from dflash.engine.resolve import resolve
from dflash.models.pair import PairSpec, placement
from dflash.ops import attention, dispatch
from dflash.train.learner import Speedups
from tests.support.oracles import traces
from tests.support.tiny import random_prompts

launch = pytest.importorskip("dflash.ops.kernels.launch")

GPU = torch.device("cuda", 0)
ON_THE_GPU = SimpleNamespace(is_cuda=True, device=GPU)


@pytest.fixture(autouse=True)
def forget_the_card():
    def forget():
        dispatch.has_kernels.cache_clear()
        launch.card_of.cache_clear()

    forget()
    yield
    forget()


@pytest.fixture
def card(monkeypatch):
    def plug_in(name, major, minor, hip=None):
        sizes = {"multi_processor_count": 40, "shared_memory_per_block_optin": 2**16}
        properties = SimpleNamespace(name=name, major=major, minor=minor, **sizes)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)

    return plug_in


def assert_torch_forms(pair, caplog, words):
    with torch.no_grad():
        assert [dispatch.use_kernel(ON_THE_GPU) for _ in range(2)] == [False, False]
    assert Speedups.on(GPU, None, True, True) == Speedups(False, False, False)
    spec = PairSpec.read(str(pair.target), str(pair.draft))
    with pytest.raises(OptionError, match="needs a CUDA device that runs the kernels"):
        resolve(EngineOptions(deterministic=True), spec.target, spec.draft, torch.float16, GPU)
    (record,) = [record for record in caplog.records if record.name == "dflash"]
    assert (record.levelno, "\n" in record.message) == (logging.WARNING, False)
    assert all(word in record.message for word in ("torch forms", *words))


@pytest.mark.parametrize(
    ("which", "cause"),
    [(("Tesla T4", 7, 5), "sm_75"), (("Tesla V100", 7, 0), "sm_70"), (("Instinct MI300X", 9, 4, "7.0"), "NVIDIA")],
)
def test_a_card_without_kernels_gets_the_torch_forms_and_one_line(card, pair, caplog, which, cause):
    card(*which)
    assert_torch_forms(pair, caplog, [which[0], cause])


@pytest.mark.parametrize(
    ("missing", "cause"), [("PATH", "a C compiler"), ("CC", "a C compiler"), ("headers", "Python.h"), ("triton", "not")]
)
def test_a_machine_without_tritons_tools_gets_them_too(card, pair, caplog, monkeypatch, tmp_path, missing, cause):
    card("A100", 8, 0)
    monkeypatch.delenv("CC", raising=False)
    if missing == "headers":
        (tmp_path / "cc").write_text("#!/bin/sh\nexit 1\n")
        (tmp_path / "cc").chmod(0o755)
        monkeypatch.setenv("CC", str(tmp_path / "cc"))
    elif missing == "triton":
        monkeypatch.setattr(dispatch, "find_spec", lambda name: None)
    else:
        monkeypatch.setenv(missing, str(tmp_path / "nothing"))
    assert_torch_forms(pair, caplog, [cause])


@pytest.mark.parametrize(("major", "minor", "pdl"), [(8, 0, False), (8, 9, False), (9, 0, True), (12, 0, True)])
def test_ampere_and_later_get_the_kernels_in_silence(card, caplog, major, minor, pdl):
    if cause := dispatch._compiler_obstacle():
        pytest.skip(cause)
    card("A card", major, minor)
    with torch.no_grad():
        assert dispatch.use_kernel(ON_THE_GPU)
    assert Speedups.on(GPU, None, True, True) == Speedups(True, True, True)
    assert (launch.pdl_options(GPU)["launch_pdl"], caplog.records) == (pdl, [])


@pytest.mark.parametrize(
    ("major", "version", "gluon", "warnings"),
    [(9, "3.6.0", True, 0), (9, "3.8.1", True, 0), (9, "3.60.0", False, 1), (8, "3.60.0", False, 0)],
)
def test_hopper_says_when_triton_keeps_its_own_kernels_off(card, caplog, monkeypatch, major, version, gluon, warnings):
    card("A card", major, 0)
    monkeypatch.setattr(dispatch, "_compiler_obstacle", lambda: None)
    monkeypatch.setattr("triton.__version__", version)
    assert [dispatch.has_kernels(GPU) for _ in range(2)] == [True, True]
    assert launch.has_gluon(GPU) == gluon
    assert ["portable kernels" in line and version in line for line in caplog.messages] == [True] * warnings


@pytest.mark.parametrize(
    ("which", "dtype"),
    [(("T4", 7, 5), torch.float16), (("A10", 8, 6), torch.bfloat16), (("MI300X", 9, 4, "7.0"), torch.bfloat16)],
)
def test_auto_is_bfloat16_only_where_the_card_has_it(card, which, dtype):
    card(*which)
    assert placement(EngineOptions(device="cuda:0")) == (dtype, GPU)
    assert placement(EngineOptions(device="cuda:0", dtype="float32")) == (torch.float32, GPU)


@pytest.mark.parametrize("options", [{"speculation": "chain"}, {"speculation": "tree", "tree_size": 8}])
def test_the_torch_form_of_attention_gathers_a_bounded_number_of_keys(windowed_pair, monkeypatch, options):
    prompts, params = random_prompts([5, 9, 14, 20, 7]), SamplingParams(max_tokens=12)
    blocks, gathered = attention._blocks, []

    def counted(q, cache, rows, mask, max_keys):
        gathered.append(len(rows.slots) * max_keys * cache[:, 0].numel())
        return blocks(q, cache, rows, mask, max_keys)

    monkeypatch.setattr(attention, "_blocks", counted)
    wanted = traces(windowed_pair.engine(**options).generate(prompts, params))
    bound = max(gathered) * 2 // 5
    gathered.clear()
    monkeypatch.setattr(attention, "_GATHERED_VALUES", bound)
    assert traces(windowed_pair.engine(**options).generate(prompts, params)) == wanted
    assert bound / 2 < max(gathered) <= bound


@pytest.mark.gpu
def test_a_real_gpu_without_a_compiler_accepts_what_the_cpu_does(any_pair, monkeypatch, caplog):
    monkeypatch.setenv("CC", "/no/compiler")
    prompts, params = random_prompts([5, 9, 14]), SamplingParams(max_tokens=20)
    wanted = traces(any_pair.engine(speculation="chain").generate(prompts, params))
    with any_pair.engine(speculation="chain", device="cuda", dtype="float32") as engine:
        engine.warm_up()
        assert traces(engine.generate(prompts, params)) == wanted
    assert caplog.text.count("needs a C compiler") == 1
