"""The host's work for a step grows neither with the queue nor with the answer."""

import pytest

from dflash import SamplingParams
from tests.support import tiny
from tests.support.lines import lines_run
from tests.support.scripted import script_target


def test_a_step_with_100000_waiting_requests_costs_what_it_does_with_100(pair):
    def cost(waiting):
        engine, params = pair.engine(max_batch=2), SamplingParams(max_tokens=6)
        numbers = [engine.add([1, 2, 3], params) for _ in range(waiting)]
        engine.step()
        engine.abort(numbers[-1])
        return lines_run(lambda: [engine.step() for _ in range(12)])

    assert cost(100_000) == cost(100)


@pytest.mark.parametrize("token", [0x80, 0xE6, tiny.END_OF_TURN], ids=["stray bytes", "first bytes", "EOS"])
def test_streaming_tokens_without_text_is_linear(byte_pair, monkeypatch, token):
    script_target(monkeypatch, [1] + [token] * 1000)
    engine, decoded = byte_pair.engine(draft=None), []
    backend = engine.pair.tokenizer.backend
    decode = backend.decode
    monkeypatch.setattr(backend, "decode", lambda ids, **keys: decoded.append(len(ids)) or decode(ids, **keys))
    stream = engine.stream([1], SamplingParams(max_tokens=400, ignore_eos=True, stop="never"))

    def read(count=32):
        return [next(stream) for _ in range(count)]

    early = lines_run(read)
    read(320)
    assert lines_run(read) < 1.05 * early
    assert sum(decoded) < 4 * 400
