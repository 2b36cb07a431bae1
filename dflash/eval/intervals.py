"""Jackknife 95% confidence intervals. The unit is the request, since one request's steps are not independent."""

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
    if len(stepped) < 2:
        return None
    whole, without_each = _leave_one_out(stepped)
    half_width = _half_width(without_each)
    return max(1.0, whole - half_width), whole + half_width


def change_interval(base: Sequence[RequestResult], new: Sequence[RequestResult]) -> Interval | None:
    """Returns the interval of the pooled length's relative change. `base[i]` and `new[i]` answer one prompt."""
    if min(sum(bool(request.emitted) for request in run) for run in (base, new)) < 2:
        return None
    (before, before_without), (after, after_without) = _leave_one_out(base), _leave_one_out(new)
    centre, half_width = math.log(after / before), _half_width(np.log(after_without / before_without))
    return math.expm1(centre - half_width), math.expm1(centre + half_width)


def _leave_one_out(requests: Sequence[RequestResult]) -> tuple[float, np.ndarray]:
    tokens, steps = np.array([(sum(request.emitted), len(request.emitted)) for request in requests], dtype=float).T
    return float(tokens.sum() / steps.sum()), (tokens.sum() - tokens) / (steps.sum() - steps)


def _half_width(without_each: np.ndarray) -> float:
    """Returns half the interval's width, from the jackknife's standard error."""
    freedom = len(without_each) - 1
    return t_quantile(freedom) * math.sqrt(freedom * without_each.var())
