"""format.md, "Synthesis": from rows of coefficients to a lossy segment's planes."""

import numpy as np

from .arrays import Bytes, Floats, Integers, exponent_field, floats, integers, power_of_two, wrap
from .bases import Basis
from .census import meet
from .elements import Shape, store, whole_values
from .lossy_codes import Coefficients
from .segments import Segment


def squared_length(values: Floats) -> Floats:
    """Along the last axis, which is kept."""
    sums = np.zeros((*values.shape[:-1], 16), np.float32)
    for start in range(0, values.shape[-1], 16):
        sums += values[..., start : start + 16] * values[..., start : start + 16]
    sums = sums[..., :8] + sums[..., 8:]
    sums = sums[..., :4] + sums[..., 4:]
    return floats((sums[..., 0:1] + sums[..., 2:3]) + (sums[..., 1:2] + sums[..., 3:4]))


def quick_sums(inputs: Integers, weights: Integers) -> Integers:
    """Those of "Quick lossy blocks"."""
    q = np.maximum(-(-np.abs(weights).max(0, initial=0) // 127), 1)
    rounded = q * integers(np.rint(floats(weights) * (np.float32(1) / floats(q))))
    large = (np.abs(inputs) > 63).reshape(len(inputs), inputs.shape[1] // 16, 16).any(2)
    fine = np.repeat(np.cumsum(large[:, ::-1], 1)[:, ::-1] > 0, 16, 1)
    for row in fine[np.any(inputs != 0, 1)]:
        meet("rounded weights", "none" if row.all() else "some" if row.any() else "all")
    return integers((inputs * fine) @ weights + (inputs * ~fine) @ rounded)


def places_of(block: Coefficients, basis: Basis) -> Floats:
    """Steps 1 to 4."""
    coefficients, steps = block
    field = exponent_field(np.float32(1.0625) * squared_length(coefficients))
    e = 14 - ((np.maximum(field, 64) - 127) >> 1)
    s = power_of_two(e) if steps is None else np.minimum(power_of_two(e), np.float32(10) / steps)
    features = integers(np.rint(coefficients * s))

    chain = np.repeat(basis.chains, 16)
    if basis.wide:
        meet("wide matrix", "with inputs" if len(basis.matrices[0].weights) else "with none")
    else:
        meet("joint matrix", len(basis.matrices[-1].weights) > 0)
        meet("groups", "one" if len(basis.matrices) == 2 else "several")

    # This undoes the queue: a matrix's joined tiles are at its end, and its sums go to its front.
    queue = np.zeros((len(coefficients), 0), np.int64)
    for number, matrix in reversed(list(enumerate(basis.matrices))):
        queue, sums = np.split(queue, [queue.shape[1] - 16 * matrix.joined], 1)
        joined = np.clip(((sums >> 13) + 1) >> 1, -32767, 32767)
        inputs = np.concatenate([joined, features[:, chain == number]], 1)
        sums = inputs @ matrix.weights if steps is None else quick_sums(inputs, matrix.weights)
        queue = np.concatenate([wrap(sums, 32), queue], 1)
    places: Floats = floats(queue) * (np.float32(2**-14) / s)
    if basis.wide:
        places += coefficients[:, np.argsort(chain, kind="stable")[-places.shape[1] :]]
    return places


def shaped(places: Floats, shape: Floats) -> Floats:
    """Step 5, for one head."""
    natural = np.zeros_like(places)
    for i in range(len(shape)):
        natural[:, i:] += places[:, i : i + 1] * shape[i, i:]
    return natural


def synthesise(
    coefficients: Coefficients,
    basis: Basis,
    segment: Segment,
    shapes: list[Shape],
    base: list[Bytes] | None,
) -> list[Bytes]:
    places = places_of(coefficients, basis)
    positions = segment.position + np.arange(segment.rows)
    planes = {}
    for number, frame, means, head_shapes in basis.planes:
        kind, width = shapes[number].type, len(means)
        heads = np.split(places[:, :width], len(head_shapes), 1)
        places = places[:, width:]
        natural = np.concatenate(list(map(shaped, heads, head_shapes)), 1)
        natural = natural[1:] + (means + natural[0])

        transformed = frame.is_transformed(kind, segment.rotated)
        stored = frame.stored(natural, slice(0, width), positions, transformed)
        values = stored[:, np.argsort(frame.channels)]
        if base:
            values = values + whole_values(kind, base[number])
        planes[number] = store(kind, values)
        meet("refinement" if base else "lossy", kind.name)
        meet("lossy plane", "transformed" if transformed else "not transformed")
    return [planes[number] for number in range(len(shapes))]
