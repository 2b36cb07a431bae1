"""The process that loads one engine for one job, warms up, waits for its turn, and then times each measure."""

import pickle
import statistics
import sys
from collections.abc import Iterator

from versus.jobs import Answer
from versus.order import OURS, VLLM, Order


def engines(order: Order) -> Iterator[tuple[str, Answer]]:
    """Yields each column's engine, warmed up. All compiling is over before the first one comes."""
    if order.engine == OURS:
        from versus.our_side import our_engines

        yield from our_engines(order)
    else:
        from versus.vllm_side import vllm_engine

        answer = vllm_engine(order)
        order.warm_up(answer)
        yield VLLM, answer


def main() -> None:
    order: Order = pickle.load(sys.stdin.buffer)
    for number, (column, answer) in enumerate(engines(order)):
        if number == 0:
            order.report(ready=True)
            if not sys.stdin.buffer.readline():  # the driver has gone
                return
        for measure in order.job.measures:
            values = [measure.take(answer, order.target["vocab_size"]) for _ in range(measure.repeats)]
            order.report(column=column, measure=str(measure), value=statistics.median(values), samples=values)
    order.report(done=True)


if __name__ == "__main__":
    main()
