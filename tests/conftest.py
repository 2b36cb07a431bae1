import gc
import os
import signal
import sys
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
else:
    sys.modules["fla"] = None  # with it, `transformers` would run GPU kernels on the oracle's CPU tensors

from hypothesis import settings
from transformers.utils import logging

from dflash.cli.app import main
from tests.support import tiny
from tests.support.families import write_family

if not torch.cuda.is_available() and find_spec("triton"):
    from tests.support import interpreter

    interpreter.speed_up()

gc.set_threshold(50_000)  # at the default of 700, collecting takes a twentieth of the time
logging.disable_progress_bar()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# A background job inherits SIGINT ignored, and would pass that on to the processes that tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# The tests of kernels and graphs need none of these, so a GPU's environment may lack them.
NOT_FOR_THE_GPU = {
    *("chardet", "datasets", "openpyxl", "pyarrow", "peft", "sentencepiece"),
    *("auto_round", "auto_round_extension", "compressed_tensors"),
    *("fastapi", "openai", "prometheus_client", "pydantic", "starlette", "uvicorn"),
    *("httpx2", "jsonschema", "xgrammar"),
}
WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "use_sliding_window": True, "sliding_window": 8}


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail, and do not skip, without a GPU")


def pytest_configure(config):
    if config.getoption("--require-gpu") and not torch.cuda.is_available():
        raise pytest.UsageError("torch sees no GPU")


class ModuleThatMaySkip(pytest.Module):
    def collect(self):
        try:
            return super().collect()
        except self.CollectError as error:
            if isinstance(error.__cause__, ModuleNotFoundError) and error.__cause__.name in NOT_FOR_THE_GPU:
                pytest.skip(f"needs {error.__cause__.name}", allow_module_level=True)
            raise


def pytest_pycollect_makemodule(module_path, parent):
    """Only `make test-gpu` skips such a module. Under `make test` a missing package is an error."""
    if parent.config.getoption("--require-gpu"):
        return ModuleThatMaySkip.from_parent(parent, path=module_path)
    return None


def pytest_collection_finish():
    gc.freeze()  # so that no full collection goes through what has been imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def pair(tmp_path_factory):
    """Random weights over the 6 tokens `a` to `f`, with block 4: some drafts are right, and they follow the context."""
    folder = tmp_path_factory.mktemp("pair")
    target = tiny.write_target(folder / "target")
    tiny.write_letter_tokenizer(target, 6)
    return tiny.TinyPair(target, tiny.write_drafter(folder / "draft", target))


@pytest.fixture(scope="session")
def byte_pair(tmp_path_factory):
    """Random weights, a token for each byte, and a chat template. Hardly a draft is right."""
    folder = tmp_path_factory.mktemp("byte_pair")
    target = tiny.write_target(folder / "target", vocab_size=tiny.BYTE_VOCABULARY, max_position_embeddings=1024)
    tiny.write_byte_tokenizer(target)
    return tiny.TinyPair(target, tiny.write_drafter(folder / "draft", target, mask_token_id=258))


@pytest.fixture(scope="session")
def windowed_pair(pair, tmp_path_factory):
    """One draft layer sees 8 tokens, and the other all."""
    return tiny.TinyPair(pair.target, tiny.write_drafter(tmp_path_factory.mktemp("windowed"), pair.target, **WINDOWED))


@pytest.fixture(scope="session")
def hybrid_pair(tmp_path_factory):
    """It has all four pools."""
    folder = tmp_path_factory.mktemp("hybrid")
    target = write_family(folder / "target", "qwen3_5_text")
    return tiny.TinyPair(target, tiny.write_drafter(folder / "draft", target, **WINDOWED))


@pytest.fixture(params=["pair", "windowed_pair", "hybrid_pair"])
def any_pair(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def cli(capsys):
    """Runs `dflash` in this process, and returns its exit code, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        return stop.value.code, *capsys.readouterr()

    return run
