"""model.md, "Modelled segments"."""

from itertools import accumulate

import numpy as np

from .arrays import Bytes, Floats, tame
from .census import meet
from .elements import Q8_0, STORABLE, Shape, store, whole_values
from .forward import Network
from .frames import transform
from .rules import Rule, require
from .segments import Run, Segment


def check_planes(network: Network, shapes: list[Shape]) -> None:
    width = network.kv_heads * network.head
    fit = all(shape.type in STORABLE and shape.channels == width for shape in shapes)
    require(fit and len(shapes) == 2 * network.layers, Rule.MODELLED_PLANES)


class Forecast:
    """Runs the model over a segment's tokens, as far as the segment's planes are decoded."""

    def __init__(
        self,
        network: Network,
        segment: Segment,
        run: Run,
        shapes: list[Shape],
        earlier: list[Bytes],
    ) -> None:
        """`earlier` is the session's rows before the segment."""
        require(2 * run.layers in accumulate(b.planes for b in segment.blocks), Rule.RUN_BLOCKS)
        require(max(run.tokens) < network.vocabulary, Rule.MODELLED_TOKEN)
        meet("run", "all layers" if run.layers == network.layers else "some layers")
        meet("run", "after other rows" if segment.position else "from the first row")
        self.network = network
        self.segment = segment
        self.layers = run.layers
        self.shapes = shapes
        self.earlier = earlier
        self.x = network.embeddings[run.tokens]
        self.q, self.k, self.v = network.begin_layer(0, self.x, segment.position)

    def transformed(self, plane: int, values: Floats) -> Floats:
        head = self.network.head
        if self.shapes[plane].type != Q8_0 or not self.segment.rotated or head % 64:
            return values
        meet("modelled", "transformed")
        return transform(values, 64 if plane % 2 else head & -head)

    def remembered(self, plane: int, decoded: list[Bytes]) -> Floats:
        rows = np.concatenate([self.earlier[plane], decoded[plane]])
        return self.transformed(plane, whole_values(self.shapes[plane].type, rows))

    def base(self, decoded: list[Bytes]) -> Bytes | None:
        """Of the plane after those, if the run covers it. It is called for each plane in turn."""
        plane = len(decoded)
        layer, is_v = divmod(plane, 2)
        if layer >= self.layers:
            return None
        if layer > 0 and not is_v:
            keys, values = self.remembered(plane - 2, decoded), self.remembered(plane - 1, decoded)
            self.x = self.network.end_layer(layer - 1, self.x, self.q, keys, values)
            self.q, self.k, self.v = self.network.begin_layer(layer, self.x, self.segment.position)
        kind = self.shapes[plane].type
        meet("modelled", kind.name)
        return store(kind, self.transformed(plane, tame(self.v if is_v else self.k)))
