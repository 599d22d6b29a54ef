"""Breaches of "Commit slots", "Records" and "The index"."""

from reference.conventions import MIB, h64, h128
from reference.index import Table
from reference.records import HEADER_SIZE, RecordKind
from reference.slots import FIRST_RECORD, FREED_FEATURE, SLOTS

from ..container import index_key
from ..draft import Draft, track
from ..wire import digest, text, u, v
from .cases import Case, Cases, bare, hold

# The key of the session "a", whose nodes a reader cannot avoid.
KEY = index_key(Table.SESSIONS, h128(b"a"))


def slot(**edits: bytes) -> Case:
    def make(d: Draft) -> None:
        bare(d)
        d.commit(SLOTS, **edits)

    return make


def flipped(*offsets: int) -> Case:
    def make(d: Draft) -> None:
        bare(d)
        d.commit()
        d.flip(*offsets)

    return make


def later_version(d: Draft) -> None:
    """Only in the older slot, and with offsets that version 1 would not take."""
    bare(d)
    d.commit(version=u(32, 2**31), end=u(64, 0))
    d.commit(slots=(4096,))


def cut_short(d: Draft) -> None:
    bare(d)
    d.commit()
    bare(d, b"b")
    d.commit()
    del d.data[-1]


def with_header(**edits: bytes) -> Case:
    """A session's record is replaced by one with that header."""

    def make(d: Draft) -> None:
        offset, key = bare(d), h128(b"a")
        del d.data[offset:]
        d.append(RecordKind.SESSION, key, d.payloads[RecordKind.SESSION, key], b"a", **edits)

    return make


def other_name(d: Draft) -> None:
    d.index[KEY] = v(bare(d)) + b"b"


def rekeyed(d: Draft, kind: RecordKind, key: int) -> int:
    """Moves the last record to another key."""
    payload = d.payloads[kind, key]
    del d.data[-HEADER_SIZE - len(payload) :]
    d.index.popitem()
    d.append(kind, key ^ 1, payload, b"a" if kind == RecordKind.SESSION else b"")
    return key ^ 1


def segment_key(d: Draft) -> None:
    stored = d.segment()
    hold(d, stored._replace(id=rekeyed(d, RecordKind.SEGMENT, stored.id)))


def session_key(d: Draft) -> None:
    bare(d)
    rekeyed(d, RecordKind.SESSION, h128(b"a"))


def missing_block(d: Draft) -> None:
    stored = d.segment()
    d.data, d.index = d.data[:FIRST_RECORD], {}
    d.append(RecordKind.SEGMENT, stored.id, d.payloads[RecordKind.SEGMENT, stored.id])
    hold(d, stored)


def wrong_target(d: Draft) -> None:
    """The index leads to a good copy of the block, under another key."""
    stored = d.segment()
    key = stored.segment.blocks[0].id
    offset = d.append(RecordKind.BLOCK, 1, d.payloads[RecordKind.BLOCK, key])
    d.index[index_key(Table.BLOCKS, key)] = v(offset)
    d.session(track(stored))


def node(path: str, given_depth: int | None = None, /, **edits: bytes) -> Case:
    """Two sessions, and changes to the root or to the node that they share."""

    def make(d: Draft) -> None:
        bare(d)
        bare(d, b"b")
        if given_depth is not None:
            d.depths[path] = given_depth
        d.node_edits[path] = dict(edits)

    return make


def wrong_leaf(d: Draft) -> None:
    offset = bare(d)
    d.node_edits[""] = {"children": bytes.fromhex("3" + KEY[1:]) + text(v(offset) + b"a")}


def extra_leaf(d: Draft) -> None:
    bare(d)
    d.node_edits[""] = {"leaves": u(16, 0b1100)}


def long_value(d: Draft) -> None:
    bare(d)
    d.index[index_key(15, 0)] = bytes(4113)


def long_node(d: Draft) -> None:
    """It only claims the size."""
    bare(d)
    d.commit()
    root = int.from_bytes(d.data[32:40], "little")
    d.data[root : root + 3] = v(66_305)


def lost_removal(d: Draft) -> None:
    """One bad stretch takes a removal, the replacement and the index."""
    bare(d)
    d.commit()
    start = d.append(RecordKind.REMOVAL, h128(b"a"), b"")
    bare(d)
    d.commit()
    stop = len(d.data) - HEADER_SIZE - 40
    d.data[start:stop] = bytes(stop - start)


def token_cycle(d: Draft) -> None:
    """From the root of the identity that is unknown, to a node that leads to itself."""
    d.session(d.token_list(7, 8), listed=True)
    root = h64(digest(0))
    child = h64(u(32, 7), root)
    d.index[index_key(Table.TOKENS, 0)] = b""
    d.index[index_key(Table.TOKENS, root << 64 | 2**63 + 7)] = v(1) + u(64, child)
    d.index[index_key(Table.TOKENS, child << 64 | 2**63 + 8)] = v(1) + u(64, child)


def freed_range(d: Draft) -> None:
    """The range reaches one byte into the free record."""
    bare(d)
    d.features = FREED_FEATURE
    d.append(RecordKind.FREE, 0, v(0) + v(1) + v(len(d.data) - FIRST_RECORD) + v(1))


CASES: Cases = {
    "slots_damaged-checksum": flipped(56, 4096 + 56),
    "slots_damaged-magic": slot(magic=b"\x89KVTRIE\r"),
    "slots_damaged-end": slot(end=u(64, FIRST_RECORD - 1), root=u(64, 0)),
    "slots_damaged-root": slot(root=u(64, 2**20)),
    "slot_version": slot(version=u(32, 2**31)),
    "slot_version-older_slot": later_version,
    "slot_feature": slot(features=u(32, 2**31)),
    "file_short": cut_short,
    "session_doubtful": lost_removal,
    "record_header_checksum": flipped(FIRST_RECORD + 29),
    "record_payload_checksum": with_header(checksum=u(64, 0)),
    "record_bounds": with_header(size=u(32, 1000)),
    "limit_payload": with_header(size=u(32, 40 * MIB + 1)),
    "record_kind": with_header(kind=u(8, 255)),
    "index_name": other_name,
    "segment_key": segment_key,
    "session_key": session_key,
    "record_missing": missing_block,
    "index_target": wrong_target,
    "node_checksum": node("2", checksum=bytes(4)),
    "node_bounds": node("", children=v(0)),
    "node_depth": node("2", depth=v(34), prefix=bytes.fromhex(KEY)),
    "node_leaves": extra_leaf,
    "node_deeper": node("2", 0),
    "node_children": node("2", 1),
    "node_nibbles-node": node("2", prefix=b"\x30"),
    "node_nibbles-leaf": wrong_leaf,
    "root_depth": node("", 2),
    "structure_long-node": node("2", end=b"\0"),
    "limit_index_value": long_value,
    "limit_node": long_node,
    "freed_range": freed_range,
    "token_edge_depth": token_cycle,
}
