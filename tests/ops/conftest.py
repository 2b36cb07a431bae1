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


@pytest.fixture
def bfloat16_anywhere(monkeypatch):
    """Has torch convert bfloat16 in the interpreter, which holds its bits as integers and would multiply those."""
    if DEVICE.type == "cuda":
        return
    import triton.language as tl
    from triton.runtime import interpreter

    builder, dot = interpreter.interpreter_builder, interpreter.InterpreterBuilder.create_dot

    def convert(data, source, goal, rounding):
        types = (torch.bfloat16, torch.float32) if source == tl.bfloat16 else (torch.float32, torch.bfloat16)
        values = torch.frombuffer(bytearray(data.tobytes()), dtype=types[0]).view(data.shape).to(types[1])
        return values.view(torch.int32 if source == tl.bfloat16 else torch.int16).numpy()

    def widened_dot(self, a, b, *rest):
        return dot(self, builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), *rest)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", widened_dot)
