import functools
from typing import Any

import numpy as np
import openzl.ext as zl

from rivals.base import Array, Rival, array_rival


@functools.cache
def compressor(kind: str) -> Any:
    """Floats are split into exponents and the rest, as OpenZL does for checkpoints."""
    result = zl.Compressor()
    graph = zl.graphs.Fse()(result)
    if kind != "codes":
        split = zl.nodes.BFloat16Deconstruct if kind == "bf16" else zl.nodes.Float16Deconstruct
        graph = split()(result, sign_frac=zl.graphs.Entropy()(result), exponent=graph)
    result.select_starting_graph(graph)
    return result


def compress(matrix: Array, element: str) -> bytes:
    context = zl.CCtx()
    context.ref_compressor(compressor("codes" if matrix.itemsize == 1 else element))
    context.set_parameter(zl.CParam.FormatVersion, zl.MAX_FORMAT_VERSION)
    values = matrix.ravel().view(f"u{matrix.itemsize}")
    return bytes(context.compress([zl.Input(zl.Type.Numeric, values)]))


def decompress(frame: bytes, kind: np.dtype[Any]) -> Array:
    return np.frombuffer(zl.DCtx().decompress(frame)[0].content.as_bytes(), kind)


def rivals(element: str) -> list[Rival]:
    typed = functools.partial(compress, element=element)
    return [array_rival("OpenZL", element, by, typed, decompress) for by in (False, True)]
