"""Where in a module each tensor of a checkpoint goes."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor, nn

from dflash.models.drafters.mtp import MtpHead
from dflash.models.layers import Experts
from dflash.models.linear import Linear
from dflash.models.loading.weight_file import MTP_PREFIX, TEXT
from dflash.models.target import Target
from dflash.ops.quant_weight import QuantWeight


class QuantRows(NamedTuple):
    """The rows of a quantised weight that stand for one tensor of `shape`."""

    weight: QuantWeight
    start: int
    shape: tuple[int, ...]


Place = Tensor | QuantRows


def places_in(module: nn.Module, prefix: str = TEXT, each_expert: bool = False) -> dict[str, Place]:
    """Names the module's weights as a 16-bit checkpoint does. Tensors are views: writing to one writes to the module.

    `prefix` stands before all of a target but its head. Experts are stored either stacked or each by itself.
    """
    places = dict(_walk(module, MTP_PREFIX if isinstance(module, MtpHead) else "", each_expert))
    if not isinstance(module, Target):
        return places
    return {name if name.startswith("lm_head.") else prefix + name: place for name, place in places.items()}


def _walk(module: nn.Module, path: str, each_expert: bool) -> Iterator[tuple[str, Place]]:
    """`path` is empty, or ends with a dot."""
    if isinstance(module, Linear):
        siblings = "".join(path[:-1].rpartition(".")[:2])
        names = [f"{siblings}{part}." for part in module.parts] if module.parts else [path]
        sizes = list(module.parts.values()) if module.parts else [module.outputs]
        yield from zip([f"{name}weight" for name in names], _split(module.matrices(), sizes), strict=True)
        if module.bias is not None:
            yield from zip([f"{name}bias" for name in names], module.bias.detach().split(sizes), strict=True)
    elif isinstance(module, Experts):
        for kind in ("gate_up_proj", "down_proj"):
            yield from _experts(getattr(module, kind), path, kind, each_expert)
    else:
        for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            yield path + name, tensor.detach()
        for name, child in module.named_children():
            yield from _walk(child, f"{path}{name}.", each_expert)


def _split(matrices: list[Tensor | QuantWeight], sizes: list[int]) -> Iterator[Place]:
    """Cuts the matrices, one after another, into runs of rows."""
    left = iter(sizes)
    for matrix in matrices:
        start = 0
        while start < matrix.shape[0]:
            size = next(left)
            if isinstance(matrix, QuantWeight):
                yield QuantRows(matrix, start, (size, matrix.shape[1]))
            else:
                yield matrix.detach()[start : start + size]
            start += size


def _experts(stack: Tensor | QuantWeight, path: str, kind: str, each_expert: bool) -> Iterator[tuple[str, Place]]:
    if not each_expert:
        yield path + kind, QuantRows(stack, 0, stack.shape) if isinstance(stack, QuantWeight) else stack.detach()
        return
    (count, outputs, inputs), parts = stack.shape, kind.split("_")[:-1]
    names, size = [f"{path}{n}.{part}_proj.weight" for n in range(count) for part in parts], outputs // len(parts)
    if isinstance(stack, QuantWeight):
        yield from ((name, QuantRows(stack, number * size, (size, inputs))) for number, name in enumerate(names))
    else:
        yield from zip(names, stack.detach().view(len(names), size, inputs), strict=True)
