"""What works together is decided in one table, and the docs show that table."""

import re
from itertools import combinations
from pathlib import Path

import pytest
import torch

from dflash import OptionError
from dflash.config import EngineOptions
from dflash.engine.resolve import UNSUPPORTED, Feature, resolve
from dflash.models.pair import PairSpec
from dflash.speculation.shapes import StepShape
from tests.support.families import write_pair
from tests.support.tiny import write_drafter

GPU = torch.bfloat16, torch.device("cuda")
OPTIONS = {
    Feature.DETERMINISTIC: {"deterministic": True},
    Feature.TREES: {"speculation": "tree"},
    Feature.TENSOR_PARALLEL: {"tensor_parallel": 2},
    Feature.CONTEXT_PARALLEL: {"context_parallel": 2},
    Feature.FP8_DRAFTER: {"draft_quantization": "fp8"},
    Feature.INT8_DRAFTER: {"draft_quantization": "int8"},
}
SECOND = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 4, "selector_top_k": 3}


@pytest.fixture(scope="module")
def resolved(pair, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resolve")
    kinds = {(True, False): "qwen3_5", (False, True): "qwen3_moe", (True, True): "qwen3_5_moe"}
    pairs = {key: write_pair(folder / kind, kind) for key, kind in kinds.items()} | {(False, False): pair}
    targets = {key: PairSpec.read(str(own.target), None).target for key, own in pairs.items()}
    second = write_drafter(folder / "second", pair.target, own=SECOND, architectures=["DFlash2DraftModel"])
    drafts = [PairSpec.read(str(pair.target), str(draft)).draft for draft in (pair.draft, second)]

    def resolve_with(*features):
        options = EngineOptions(**{key: value for one in features for key, value in OPTIONS.get(one, {}).items()})
        target = targets[Feature.HYBRID in features, Feature.EXPERTS in features]
        place = (torch.float32, torch.device("cpu")) if Feature.VENDOR_GEMM in features else GPU
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("dflash.engine.resolve.has_fp8", lambda device: Feature.NO_FP8_CORES not in features)
            patch.setattr("dflash.engine.resolve.has_int8", lambda device: Feature.NO_INT8_GEMM not in features)
            return resolve(options, target, drafts[Feature.DFLASH2 in features], *place)

    return resolve_with


@pytest.mark.parametrize("features", [*combinations(Feature, 2)], ids=lambda two: "-".join(one.name for one in two))
def test_two_features_resolve_or_are_refused_by_both_names(resolved, features):
    if features in UNSUPPORTED or features[::-1] in UNSUPPORTED:
        with pytest.raises(OptionError, match="is not supported with") as refusal:
            resolved(*features)
        assert all(feature.value in str(refusal.value) for feature in features)
    else:
        assert resolved(*features).shapes[-1].rows > 1


def test_auto_uses_trees_only_where_they_are_supported(resolved):
    assert resolved().shapes[-1] == StepShape(64, tree=True)
    assert resolved(Feature.DETERMINISTIC).shapes == (StepShape(4),)
    assert resolved(Feature.DETERMINISTIC, Feature.TREES).shapes == (StepShape(64, tree=True),)
    assert resolved(Feature.HYBRID).shapes == resolved().shapes
    assert resolved(Feature.CONTEXT_PARALLEL).shapes == tuple(StepShape(2**power) for power in range(6))


def test_auto_has_sizes_of_its_own_on_a_cpu(resolved):
    assert [shape.rows for shape in resolved().shapes] == [1, 2, 4, 8, 16, 32, 64]
    assert [shape.rows for shape in resolved(Feature.VENDOR_GEMM).shapes] == [1, 2, 4, 8, 14, 28, 64]


def test_an_engine_refuses_before_it_loads(pair, monkeypatch):
    monkeypatch.setattr(PairSpec, "build", lambda *_: pytest.fail("the weights were loaded"))
    with pytest.raises(OptionError, match="needs a CUDA device"):
        pair.engine(deterministic=True)
    with pytest.raises(OptionError, match="context_parallel is not supported with trees"):
        pair.engine(context_parallel=2, speculation="tree")


def test_the_docs_show_the_table():
    page = (Path(__file__).parents[2] / "docs/api.md").read_text().replace("`", "")
    section = page.split("### What works together")[1].split("\n#")[0]
    rows = re.findall(r"^\| (.+) \| (.+) \|$", section, re.MULTILINE)[1:]
    shown = {(first, second) for first, others in rows for second in others.split("; ")}
    assert shown == {(first.value, second.value) for first, second in UNSUPPORTED}
