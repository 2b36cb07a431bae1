import pytest

from tests.support.trained import train_drafter, write_hybrid_target, write_trained_pair


@pytest.fixture(scope="session")
def trained_pair(tmp_path_factory):
    """Block 6 and an acceptance length of about 4 on `trained_prompts`, which depends on the context and the taps."""
    return write_trained_pair(tmp_path_factory.mktemp("trained_pair"))


@pytest.fixture(scope="session")
def hybrid_target(tmp_path_factory):
    return write_hybrid_target(tmp_path_factory.mktemp("hybrid_target"))


@pytest.fixture(scope="session")
def hybrid_pair(hybrid_target, tmp_path_factory):
    """A target with recurrent layers in the language of `trained_prompts`, and a drafter from `dflash train`."""
    return train_drafter(hybrid_target, tmp_path_factory.mktemp("hybrid_pair"))
