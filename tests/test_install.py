"""The pins, resolved against PyPI's own metadata. A CPU build of torch, as CI may have, hides torch's own pins."""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PINS = ROOT / "constraints.txt"
LINUX, MACOS = "x86_64-manylinux_2_28", "aarch64-apple-darwin"

pytestmark = pytest.mark.index


def versions(text):
    pins = [Requirement(line) for line in text.splitlines() if not line.startswith("#")]
    return {canonicalize_name(pin.name): str(pin.specifier) for pin in pins}


@pytest.fixture(autouse=True)
def macos_of_torchs_wheels(monkeypatch):
    monkeypatch.setenv("MACOSX_DEPLOYMENT_TARGET", "14.0")


def resolve(source, platform, *flags, python="3.11"):
    """uv resolves for another platform, and reads only the wheels' metadata."""
    command = [sys.executable, "-m", "uv", "pip", "compile", source, *flags, "--python", sys.executable]
    command += ["--python-platform", platform, "--python-version", python, "--only-binary", ":all:"]
    return subprocess.run([*command, "--no-config", "--no-annotate", "--no-header"], capture_output=True, text=True)


@pytest.mark.parametrize("python", ["3.11", "3.12"])
@pytest.mark.parametrize("platform", [LINUX, "aarch64-manylinux_2_28", MACOS])
def test_the_pins_resolve_and_leave_nothing_open(platform, python):
    done = resolve(ROOT / "pyproject.toml", platform, "--extra", "dev", "--constraint", PINS, python=python)
    assert done.returncode == 0, done.stderr
    chosen = versions(done.stdout)
    of_torch = {name for name in chosen if name.startswith(("nvidia-", "cuda-"))}
    assert bool(of_torch) == ("triton" in chosen) == (platform != MACOS)
    assert chosen.keys() - of_torch - versions(PINS.read_text()).keys() == set()


def test_a_triton_that_torch_does_not_take_is_caught(tmp_path):
    pins = versions(PINS.read_text())
    (tmp_path / "pins.txt").write_text(f"torch{pins['torch']}\ntriton{pins['triton'].replace('==', '>')}\n")
    done = resolve(ROOT / "pyproject.toml", LINUX, "--constraint", tmp_path / "pins.txt")
    assert done.returncode != 0
    assert f"torch{pins['torch']} depends on triton" in done.stderr


@pytest.mark.parametrize("platform", [LINUX, MACOS])
def test_the_floors_can_be_installed_together(tmp_path, platform):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [line for name, lines in project["optional-dependencies"].items() if name != "dev" for line in lines]
    (tmp_path / "floors.txt").write_text("\n".join(project["dependencies"] + extras).replace(">=", "=="))
    done = resolve(tmp_path / "floors.txt", platform)
    assert done.returncode == 0, done.stderr
