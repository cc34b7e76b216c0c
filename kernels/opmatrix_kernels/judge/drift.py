"""A rounding mode that is not to nearest, which shows as a bias of a fraction of a ULP."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from opmatrix_kernels.judge.allowances.reruns import Reruns
from opmatrix_kernels.judge.compare import compare
from opmatrix_kernels.judge.compare.host import half_ulps
from opmatrix_kernels.judge.measurement import Element, Measurement
from opmatrix_kernels.judge.suspects import Compared

_FEWEST = 48  # distinct rounded elements
SUSPECT = 0.2  # ULP


def record(measurement: Measurement, tensor: Compared, case: Reruns) -> None:
    if (bias := _bias(tensor, case)) is not None:
        measurement.biases[tensor.position] = bias
        if bias:
            measurement.biased = _misrounded(tensor)


def _bias(tensor: Compared, case: Reruns) -> float | None:
    """The rounding bias beyond chance, and beyond what rounding each step to nearest gives."""
    plain, dtype = tensor.comparison, tensor.got.dtype
    # Only a narrow result is the rounding of a wider one. An approximation has a bias of its own.
    if plain.rounded < _FEWEST or dtype != case.precision.inputs or dtype.itemsize > 2:
        return None
    if abs(plain.bias) < SUSPECT:
        return 0.0
    # Equal values round alike, so they count once.
    distinct = min(plain.rounded, tensor.expected.flatten()[: 1 << 16].unique().numel())
    if distinct < _FEWEST:
        return None
    case = replace(case, open={(tensor.direction, tensor.position): torch.empty(0)})
    honest = [0.0]
    for run in (partial(case.run, case.rounded()), case.with_scalars_rounded):
        if not min(honest) <= plain.bias <= max(honest) and (values := run()):
            other = values.of(tensor.direction)[tensor.position]
            if other.shape == tensor.expected.shape:
                honest.append(compare(other.to(dtype), tensor.expected).bias)
    bias = plain.bias - min(max(plain.bias, min(honest)), max(honest))
    chance = 2 * math.sqrt((plain.away + plain.toward) / plain.rounded / distinct)
    return math.copysign(max(0, abs(bias) - chance), bias)


def _misrounded(tensor: Compared) -> Element:
    """The first element that is not the oracle's value, rounded."""
    got, nearest = tensor.got.double(), tensor.expected.to(tensor.got).double()
    flat = int(((got != nearest) & nearest.isfinite()).flatten().byte().argmax())
    index = tuple(map(int, np.unravel_index(flat, got.shape)))
    expected = float(tensor.expected[index])
    half = float(half_ulps(np.array([expected]), tensor.format)[0])
    return Element(tensor.position, list(index), float(got[index]), expected, half, strict=True)
