"""`dflash plan`."""

from dflash import checks
from dflash.cli.command import Command, Given
from dflash.cli.flags import NUMBER, Flag
from dflash.cli.options import ENGINE_FLAGS, SAMPLING_FLAGS, engine_options

_GIB = 2**30
_GPU = Flag("gpu_memory", NUMBER, "Plan for a GPU with this many GiB free. Default: this machine's device.")


def plan(given: Given) -> int:
    """Print the memory of weights and pools, and how many requests fit, from the configs alone."""
    options, gpu_bytes = engine_options(given), None
    if "gpu_memory" in given:
        gpu_bytes = int(checks.number("gpu_memory", given["gpu_memory"], 1e-6, 1e9) * _GIB)

    from dflash.engine.footprint import footprint
    from dflash.runner.memory import DoesNotFitError
    from dflash.speculation.dflash import DFlashProposerSpec

    size = footprint(options, gpu_bytes)
    title = f"{options.model} in {str(size.config.dtype).removeprefix('torch.')}"
    stored = size.config.target.quantization
    if formats := dict.fromkeys(filter(None, (stored and stored.method, options.quantization))):
        title += f" with {' and '.join(map(str, formats))} weights"
    if options.ranks > 1:
        title += f", on each of {options.ranks} ranks"
    on_host = f"and its embedding, {_size(size.host_bytes)}, in the host's memory" if size.host_bytes else ""
    rows = [("target weights", size.target_bytes, on_host), ("drafter weights", size.drafter_bytes, "")]
    try:
        memory = size.plan()
    except DoesNotFitError as error:
        _print_table(title, rows, size.device_bytes)
        print(f"\n{_sentence(str(error))}\nThis does not fit the device.")
        return 1

    cache, proposer = memory.cache, memory.config.proposer
    copy = "drafter in int8" if isinstance(proposer, DFlashProposerSpec) and proposer.int8 else "drafter in FP8"
    rows.append((copy, proposer.extra_bytes, "with the head, beside the weights as stored"))
    for pool in cache.pools:
        held = f"{pool.pages - 1:,} states of {_size(pool.page_bytes)}"
        if pool.group.is_paged:
            held = f"{(pool.pages - 1) * cache.page_size:,} tokens of {_size(pool.page_bytes // cache.page_size)}"
        rows.append((f"{pool.name} pool", pool.bytes, f"{pool.bytes / cache.bytes:6.1%}  {held}"))
    step_rows = memory.config.batch_rows(memory.config.options.max_batch)
    rows.append(("recurrent journal", memory.journal_bytes, f"for steps of up to {step_rows:,} rows"))
    rows.append(("reserve", memory.reserve_bytes, "for activations, logits and CUDA graphs"))
    _print_table(f"{title}; max_seq_len {cache.max_seq_len:,}", rows, size.device_bytes)
    if memory.notice:
        print(f"\n{_sentence(memory.notice)}")
    print(f"\nRequests that fit at once (max_batch is {memory.config.options.max_batch}):")
    lengths = {options.kv_cache.avg_seq_len} if options.kv_cache.avg_seq_len else {1024, 8192}
    for length in sorted({min(length, cache.max_seq_len) for length in lengths} | {cache.max_seq_len}):
        print(f"{cache.requests_that_fit(length):>8,} of {length:,} tokens")
    return 0


def _print_table(title: str, rows: list[tuple[str, int, str]], device_bytes: int) -> None:
    print(f"{title}\n")
    for name, count, note in (*rows, ("total", sum(count for _, count, _ in rows), f"of {_size(device_bytes)}")):
        if count:
            print(f"{name:<18}{_size(count):>12}  {note}".rstrip())


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _size(count: int) -> str:
    power = min(3, max(0, count.bit_length() - 1) // 10)
    return f"{count / 1024**power:,.{2 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB')[power]}"


COMMAND = Command(plan, (_GPU, *ENGINE_FLAGS), on_ranks=False, passed_over=SAMPLING_FLAGS)
