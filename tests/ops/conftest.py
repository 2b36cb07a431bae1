from importlib.util import find_spec

import pytest
import torch

from tests.support.kernels import DEVICE


@pytest.fixture
def exact_fp8(monkeypatch):
    """Has torch convert to and from FP8 in the interpreter, which itself rounds wrongly and loses NaN."""
    if DEVICE.type == "cuda" or find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    types = {"fp8e4nv": torch.float8_e4m3fn, "fp16": torch.float16, "fp32": torch.float32}

    def convert(data, source, goal, rounding):
        values = torch.frombuffer(bytearray(data.tobytes()), dtype=types[source.name]).view(data.shape)
        bits = {8: torch.uint8, 16: torch.int16, 32: torch.int32}[goal.primitive_bitwidth]
        return values.to(types[goal.name]).view(bits).numpy()

    monkeypatch.setattr(interpreter, "_convert_float", convert)
