import pytest

from dflash.prompts import load_prompts


@pytest.fixture
def read(tmp_path):
    """Writes a file, and returns its prompts."""

    def run(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_prompts(tmp_path / name, **options)

    return run
