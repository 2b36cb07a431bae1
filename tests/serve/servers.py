"""Servers on loopback, in a process of their own or on a thread of this one."""

import http.client
import json
import multiprocessing
import os
import re
import select
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import openai
import torch
from prometheus_client.parser import text_string_to_metric_families

from dflash.cli.app import main
from dflash.serve.options import ServeOptions
from dflash.serve.server import Server, bind
from tests.support.ranks import loopback

PATIENCE = 300  # seconds; only a failing test waits that long
TEXT, CHAT = "/v1/completions", "/v1/chat/completions"


def user(content):
    return [{"role": "user", "content": content}]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def events(response):
    lines = [line.removeprefix("data: ") for line in response.read().decode().split("\n\n") if line]
    return [line if line == "[DONE]" else json.loads(line) for line in lines]


class Client:
    def __init__(self, url, key=None):
        self.url, self.key = url, key

    def openai(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "none", max_retries=0, timeout=PATIENCE)

    def connect(self):
        return http.client.HTTPConnection(self.url.removeprefix("http://"), timeout=PATIENCE)

    def send(self, path, body=None, connection=None, **headers):
        """Returns the open connection. A dict goes as JSON, and anything else as it is."""
        connection = connection or self.connect()
        headers = ({"Authorization": f"Bearer {self.key}"} if self.key else {}) | headers
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, headers)
        return connection

    def ask(self, path, body=None, **headers):
        with closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    def metrics(self):
        """By name without the prefix, or by name and label."""
        with closing(self.send("/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        samples = [sample for family in families for sample in family.samples]
        return {" ".join((s.name.removeprefix("dflash:"), *s.labels.values())): s.value for s in samples}

    def wait_for(self, **values):
        """Returns the metrics that had these values."""
        return wait_until(lambda: values.items() <= (metrics := self.metrics()).items() and metrics)


class Valve:
    """Stands in for the core's `step`. While shut, steps do nothing, so requests stay where they are."""

    def __init__(self, engine):
        self._step, engine.core.step = engine.core.step, self
        self.steps, self.error = float("inf"), None

    def __call__(self, **keywords):
        if self.error:
            raise self.error
        if self.steps <= 0:
            time.sleep(0.005)
            return None
        self.steps -= 1
        return self._step(**keywords)

    def open(self):
        self.steps = float("inf")


@contextmanager
def on_thread(engine, defaults=None, **options):
    options = ServeOptions("tiny", port=0, **options)
    with bind(options) as listener, ThreadPoolExecutor(1) as thread:
        server = Server(engine, options, defaults or {}, listener)
        client = Client(server.url, options.api_key)
        client.server, client.lived = server, thread.submit(server.run)
        try:
            yield client
        finally:
            server.stop()
            server.stop()
            client.lived.result(PATIENCE)


# `dflash serve`, which on SIGUSR1 also prints how many blocks of memory Python holds.
_PROGRAM = """
import gc, signal, sys
from dflash.cli.app import main

def report(*_):
    gc.collect()
    sys._clear_type_cache()
    print(sys.getallocatedblocks(), flush=True)

signal.signal(signal.SIGUSR1, report)
main()
"""


class Process(Client):
    def __init__(self, log, *flags, key):
        command = [sys.executable, "-c", _PROGRAM, "serve", "--port", "0", *map(str, flags)]
        environment, self.log = os.environ | {"DFLASH_API_KEY": key, "OMP_NUM_THREADS": "1"}, log
        with log.open("w") as errors:
            streams = {"stdout": subprocess.PIPE, "stderr": errors}
            self.process = subprocess.Popen(command, cwd=Path(__file__).parents[2], env=environment, **streams)
        super().__init__(None, key)

    def wait_for_start(self):
        def announced():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"at (http://\S+)/v1", self.log.read_text())

        self.url = wait_until(announced)[1]

    def blocks(self):
        self.process.send_signal(signal.SIGUSR1)
        assert select.select([self.process.stdout], [], [], PATIENCE)[0]
        return int(self.process.stdout.readline())

    def close(self):
        self.process.kill()
        self.process.communicate()


def _serve(log, environment, flags, prepare):
    os.environ.update(environment)
    torch.set_num_threads(1)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    if prepare:
        prepare()
    main(["serve", "--served-model-name", "tiny", "--port", "0", *map(str, flags)])


class Forked(Client):
    """`dflash serve` in a process for each rank, forked to save the imports. Each calls `prepare` first."""

    def __init__(self, folder, *flags, ranks=1, prepare=None):
        super().__init__(None)
        meeting, context = loopback(ranks), multiprocessing.get_context("forkserver")
        self.logs, self.processes = [folder / f"{rank}.log" for rank in range(ranks)], []
        for rank, log in enumerate(self.logs):
            log.touch()
            environment = meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            self.processes.append(context.Process(target=_serve, args=(log, environment, flags, prepare)))
            self.processes[-1].start()

    def wait_for_start(self):
        def announced():
            assert self.processes[0].is_alive(), self.logs[0].read_text()
            return re.search(r"at (http://\S+)/v1", self.logs[0].read_text())

        self.url = wait_until(announced)[1]

    def ends(self):
        """Waits for each rank's exit code and stderr."""
        for process in self.processes:
            process.join(PATIENCE)
        return [(process.exitcode, log.read_text()) for process, log in zip(self.processes, self.logs, strict=True)]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
