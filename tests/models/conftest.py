import shutil

import pytest

from dflash import CheckpointError
from tests.support import tiny
from tests.support.hub import mock_hub


@pytest.fixture
def spare(pair, tmp_path):
    """A copy of the pair, to damage."""
    return tiny.TinyPair(*(shutil.copytree(folder, tmp_path / folder.name) for folder in (pair.target, pair.draft)))


@pytest.fixture
def refusal(spare):
    """The message with which the spare pair fails to load. It must say whether `role` is the target or the drafter."""

    def message(role):
        with pytest.raises(CheckpointError) as caught:
            spare.engine()
        label = f"the {role.replace('draft', 'drafter')} {getattr(spare, role)}"
        assert str(caught.value).startswith(label)
        assert "\n" not in str(caught.value)
        return str(caught.value).removeprefix(label)

    return message


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path / "cache") as running:
        yield running
