"""format.md, "The index": the radix tree, read whole."""

from enum import IntEnum

from .census import meet
from .conventions import Cursor, checksum32
from .rules import Rule, require
from .slots import FIRST_RECORD


class Table(IntEnum):
    BLOCKS = 0
    SEGMENTS = 1
    SESSIONS = 2
    USES = 3
    EDGES = 4
    ANCHORS = 5
    TOKENS = 6
    PROFILES = 7
    CHOICES = 8
    FREED = 9
    NOTES = 10


# From a table's number and a digest to a value.
Index = dict[tuple[int, int], bytes]


def read_body(file: bytes, offset: int) -> Cursor:
    require(FIRST_RECORD <= offset < len(file), Rule.NODE_BOUNDS)
    node = Cursor(file[offset : offset + 66_304 + 14], Rule.NODE_BOUNDS)
    body = node.text(66_304, Rule.LIMIT_NODE)
    checked = node.data[: node.at]
    require(node.u(32) == checksum32(checked, offset), Rule.NODE_CHECKSUM)
    return Cursor(body)


def read_node(file: bytes, offset: int, path: str, index: Index) -> None:
    """Adds the keys below a node. `path` is the nibbles that lead to it, in hexadecimal."""
    body = read_body(file, offset)
    depth = body.at_most(33, Rule.NODE_DEPTH)
    prefix = body.take((depth + 1) // 2).hex()[:depth]
    present, leaves = body.u(16), body.u(16)
    require(leaves & ~present == 0, Rule.NODE_LEAVES)
    if path:
        require(depth >= len(path), Rule.NODE_DEEPER)
        require(present.bit_count() >= 2, Rule.NODE_CHILDREN)
        require(prefix.startswith(path), Rule.NODE_NIBBLES)
    else:
        require(depth == 0, Rule.ROOT_DEPTH)
    for nibble in range(16):
        below = f"{prefix}{nibble:x}"
        if leaves >> nibble & 1:
            key = prefix[: depth // 2 * 2] + body.take(17 - depth // 2).hex()
            require(key.startswith(below), Rule.NODE_NIBBLES)
            value = body.text(4112, Rule.LIMIT_INDEX_VALUE)
            if key[1] == "0" and int(key[0], 16) < len(Table):
                index[int(key[0], 16), int(key[2:], 16)] = value
                meet("table", Table(int(key[0], 16)).name.lower())
            else:
                meet("table", "unknown")
        elif present >> nibble & 1:
            distance = body.v()
            require(distance > 0, Rule.NODE_BOUNDS)
            read_node(file, offset - distance, below, index)
    body.end()


def read_index(file: bytes, root: int) -> Index:
    index: Index = {}
    if root:
        read_node(file, root, "", index)
    return index


def check_tokens(index: Index) -> None:
    """ "The table of tokens": along each edge the depth grows, so that every walk ends."""
    edges = []
    for (table, digest), value in index.items():
        if table == Table.TOKENS and digest >> 63 & 1:
            cursor = Cursor(value)
            edges.append((digest >> 64, cursor.v(), cursor.u(64)))
            cursor.end()
    depths = {child: depth for _, depth, child in edges}
    for parent, depth, _ in edges:
        require(depth > depths.get(parent, 0), Rule.TOKEN_EDGE_DEPTH)
