import pytest

from tests.support.trained import write_trained_pair


@pytest.fixture(scope="session")
def trained_pair(tmp_path_factory):
    """Block 6 and an acceptance length of about 4 on `trained_prompts`, which depends on the context and the taps."""
    return write_trained_pair(tmp_path_factory.mktemp("trained_pair"))
