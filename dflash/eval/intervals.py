"""Jackknife 95% confidence intervals. The unit is the request, since one request's steps are not independent.

Where a server counted a wave of requests together, the unit is that wave.
"""

import math
from collections.abc import Sequence

import numpy as np

from dflash.eval.run import RequestResult

Interval = tuple[float, float]


def t_quantile(freedom: int) -> float:
    """Returns Student's t at 97.5%, by Abramowitz and Stegun's series 26.7.5: within 0.2% from 3 degrees on."""
    if freedom < 3:
        return (12.7062, 4.3027)[freedom - 1]
    terms = (1.959964, 2.372271, 2.822499, 2.555850, 1.589534)
    return sum(term / freedom**power for power, term in enumerate(terms))


def pooled(requests: Sequence[RequestResult]) -> float | None:
    """Returns the acceptance length over all steps of all requests, or None if there was no step."""
    steps = sum(len(request.emitted) for request in requests)
    return sum(sum(request.emitted) for request in requests) / steps if steps else None


def pooled_interval(requests: Sequence[RequestResult]) -> Interval | None:
    """Returns the interval of the pooled acceptance length, or None if fewer than two requests took a step."""
    stepped = [request for request in requests if request.emitted]
    units = _units(stepped, stepped)
    if len(units) < 2:
        return None
    whole, without_each = _leave_one_out(units)
    half_width = _half_width(without_each)
    return max(1.0, whole - half_width), whole + half_width


def change_interval(base: Sequence[RequestResult], new: Sequence[RequestResult]) -> Interval | None:
    """Returns the interval of the pooled length's relative change. `base[i]` and `new[i]` answer one prompt."""
    grouping = new if any(request.wave is not None for request in new) else base
    units = [_units(run, grouping) for run in (base, new)]
    if min(np.count_nonzero(of_run[:, 1]) for of_run in units) < 2:
        return None
    (before, _), (after, _) = map(_leave_one_out, units)
    centre, half_width = math.log(after / before), log_ratio_half_width(*units)
    return math.expm1(centre - half_width), math.expm1(centre + half_width)


def log_ratio_half_width(base: np.ndarray, new: np.ndarray) -> float:
    """Returns half the interval of the log of one pooled rate over another. A row holds a unit's tokens and cost."""
    return _half_width(np.log(_leave_one_out(new)[1] / _leave_one_out(base)[1]))


def _units(requests: Sequence[RequestResult], grouping: Sequence[RequestResult]) -> np.ndarray:
    """Returns a row of tokens and steps for each unit. `grouping[i]` tells the wave of `requests[i]`."""
    sums: dict[int | str, tuple[int, int]] = {}
    for index, (request, grouped) in enumerate(zip(requests, grouping, strict=True)):
        unit = index if grouped.wave is None else grouped.wave
        tokens, steps = sums.get(unit, (0, 0))
        sums[unit] = tokens + sum(request.emitted), steps + len(request.emitted)
    return np.array(list(sums.values()), dtype=float).reshape(-1, 2)


def _leave_one_out(units: np.ndarray) -> tuple[float, np.ndarray]:
    tokens, steps = units.T
    return float(tokens.sum() / steps.sum()), (tokens.sum() - tokens) / (steps.sum() - steps)


def _half_width(without_each: np.ndarray) -> float:
    """Returns half the interval's width, from the jackknife's standard error."""
    freedom = len(without_each) - 1
    return t_quantile(freedom) * math.sqrt(freedom * without_each.var())
