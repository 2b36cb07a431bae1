"""Sends a server a narrow workload: a bicycle shop's help desk, from model-written templates.

    python scripts/example_traffic.py --base-url http://127.0.0.1:8000/v1 --count 256
    python scripts/example_traffic.py --base-url http://127.0.0.1:8000/v1 --count 48 --skip 256

The requests come in one fixed order, and no two have the same part and fault. Each asks for one token only, since
they are for `dflash serve --log-traffic`.
"""

import argparse
import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor

from dflash.cli.script import run_script
from dflash.errors import OptionError
from dflash.eval.remote.client import Client
from dflash.eval.remote.server import KEY_VARIABLE

SYSTEM = "You answer for a bicycle repair shop."
PARTS = (
    *("chain", "rear derailleur", "front brake", "rear brake", "saddle", "left pedal", "front wheel", "rear wheel"),
    *("handlebar", "fork", "gear shifter", "crank", "kickstand", "mudguard", "luggage rack", "headset"),
    *("bottom bracket", "cassette", "seat post", "brake lever", "rear hub", "stem", "chain guard", "lamp bracket"),
)
FAULTS = (
    *("squeaks", "rattles", "feels loose", "is rusty", "is bent", "clicks", "wobbles", "is stuck", "has a crack"),
    *("grinds", "keeps slipping", "is worn out", "vibrates", "feels stiff", "creaks", "is scratched"),
)
BIKES = ("city bike", "road bike", "mountain bike", "cargo bike", "folding bike", "e-bike", "tandem", "gravel bike")
SINCE = ("since a fall", "after the winter", "since last week", "after a long tour", "in the rain", "since I bought it")
FORMS = (
    "The {part} of my {bike} {fault} {since}. What should I do?",
    "My {bike}'s {part} {fault} {since}. How do I fix it?",
    "On my {bike}, the {part} {fault} {since}. Can you help?",
    "Hello, the {part} {fault} on my {bike} {since}. Is it safe to ride?",
)


def questions() -> list[str]:
    rng, cases = random.Random(0), list(itertools.product(PARTS, FAULTS))
    rng.shuffle(cases)
    return [
        rng.choice(FORMS).format(part=part, fault=fault, bike=rng.choice(BIKES), since=rng.choice(SINCE))
        for part, fault in cases
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--base-url", required=True)
    parser.add_argument("--count", type=int, required=True)
    parser.add_argument("--skip", type=int, default=0, help="the requests that were sent before")
    given, everything = parser.parse_args(), questions()
    if not 0 <= given.skip < given.skip + given.count <= len(everything):
        raise OptionError(f"--skip and --count must stay within the {len(everything)} requests")
    client = Client(given.base_url, api_key=os.environ.get(KEY_VARIABLE), timeout=600, retries=4)

    def ask(question: str) -> None:
        messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        client.json("v1/chat/completions", {"messages": messages, "max_tokens": 1})

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(ask, everything[given.skip : given.skip + given.count]))
    print(f"sent {given.count} requests")


if __name__ == "__main__":
    run_script(main)
