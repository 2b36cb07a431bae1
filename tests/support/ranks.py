"""Real processes on loopback, with the environment that `torchrun` gives them."""

import multiprocessing
import os
import pickle
import socket
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

# The imports take seconds. A server does them once, and each rank is forked from it.
multiprocessing.set_forkserver_preload(["tests.support.preload"])


class Ended(NamedTuple):
    code: int | None  # None if it had to be stopped
    result: Any
    out: str
    err: str


def loopback(count):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    interface = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(count)}
    return meeting | {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": interface, "DFLASH_TIMEOUT": "120"}


def _as_rank(rank, environment, folder, function, arguments):
    import torch

    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    torch.set_num_threads(1)
    for number, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / f"{rank}.{name}", os.O_WRONLY | os.O_APPEND), number)
    (folder / f"{rank}.result").write_bytes(pickle.dumps(function(rank, *arguments)))


def launch(count, function, *arguments, seconds=300, gpu=False, **environment):
    """Runs `function(rank, *arguments)` in `count` processes, and tells how each ended."""
    context, environment = multiprocessing.get_context("spawn" if gpu else "forkserver"), loopback(count) | environment
    with tempfile.TemporaryDirectory() as name:
        folder, ranks = Path(name), range(count)
        files = [[folder / f"{rank}.{kind}" for kind in ("result", "out", "err")] for rank in ranks]
        for path in (path for own in files for path in own):
            path.touch()
        processes = [
            context.Process(target=_as_rank, args=(n, environment, folder, function, arguments)) for n in ranks
        ]
        for process in processes:
            process.start()
        deadline = time.monotonic() + seconds
        try:
            for process in processes:
                process.join(max(0, deadline - time.monotonic()))
            codes = [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()
        return [
            Ended(code, pickle.loads(result.read_bytes() or pickle.dumps(None)), out.read_text(), err.read_text())
            for code, (result, out, err) in zip(codes, files, strict=True)
        ]


def results(count, function, *arguments, **options):
    """What each rank returned. All must end well."""
    ended = launch(count, function, *arguments, **options)
    report = "\n".join(
        f"rank {n}: code {one.code}, returned {one.result!r:.200}\n{one.err}" for n, one in enumerate(ended)
    )
    assert [one.code for one in ended] == [0] * count, report
    return [one.result for one in ended]
