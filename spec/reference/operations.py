"""model.md, "Operations". Each works along the last axis."""

import numpy as np

from .arrays import Floats, floats, hex_float, power_of_two, tame
from .elements import halves, to_f16
from .synthesis import squared_length

EXP_TERMS = ("0x1.3b2ab6p-7", "0x1.c6b08ep-5", "0x1.ebfbep-3", "0x1.62e43p-1", "0x1p0")


def half(x: Floats) -> Floats:
    return halves(to_f16(tame(x)))


def norm(x: Floats, gain: Floats, epsilon: np.float32) -> Floats:
    mean = squared_length(x) / np.float32(x.shape[-1])
    return floats((x * (np.float32(1) / np.sqrt(mean + epsilon))) * gain)


def sum_of_products(x: Floats, matrix: Floats) -> Floats:
    """For a matrix of inputs x outputs: the sum from 0, for each input in order."""
    sums = np.zeros((*x.shape[:-1], matrix.shape[1]), np.float32)
    for i, weights in enumerate(matrix):
        sums += x[..., i : i + 1] * weights
    return sums


def exp(x: Floats) -> Floats:
    t = x * hex_float("0x1.715476p0")
    t = np.where(t > -80, t, np.float32(-80))
    t = np.where(t < 80, t, np.float32(80))
    n = np.rint(t)
    f = t - n
    power = np.full_like(f, hex_float("0x1.5d87fep-10"))
    for term in EXP_TERMS:
        power = hex_float(term) + f * power
    return power * power_of_two(n)


def weights_of(scores: Floats) -> Floats:
    return exp(scores - np.fmax.reduce(scores, -1, keepdims=True, initial=-(2.0**30)))


def total_of(weights: Floats) -> Floats:
    sums = np.zeros((*weights.shape[:-1], 32), np.float32)
    for start in range(0, weights.shape[-1], 32):
        part = weights[..., start : start + 32]
        sums[..., : part.shape[-1]] += part
    total = np.zeros((*weights.shape[:-1], 1), np.float32)
    for i in range(32):
        total += sums[..., i : i + 1]
    return total


def rope_step(base: np.float32, head: int) -> np.float32:
    low, high = 0.0, 1.0
    for _ in range(48):
        m, p = (low + high) / 2, float(base)
        for _ in range(head // 2):
            p *= m
        low, high = (low, m) if p > 1 else (m, high)
    return np.float32(low)
