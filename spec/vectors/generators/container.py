"""Writes records, the index and commit slots."""

from itertools import groupby
from os.path import commonprefix

from reference.conventions import checksum32, h64
from reference.index import Table
from reference.rebuilding import TABLES
from reference.records import HEADER_SIZE, RecordKind
from reference.slots import FIRST_RECORD, MAGIC, SLOTS

from .wire import Fields, digest, joined, text, u, v


def index_key(table: int, key: int) -> str:
    return f"{table:x}0{key:032x}"


class Container:
    def __init__(self) -> None:
        self.data = bytearray(FIRST_RECORD)
        self.index: dict[str, bytes] = {}
        self.payloads: dict[tuple[int, int], bytes] = {}
        self.sequence = 0
        self.removals = 0
        self.features = 0
        self.committed = False
        # By the nibbles that lead to a node: a depth that it is given, and changes to its fields.
        self.depths: dict[str, int] = {}
        self.node_edits: dict[str, Fields] = {}

    def append(
        self, kind: int, key: int, payload: bytes, name: bytes = b"", /, **edits: bytes
    ) -> int:
        offset = len(self.data)
        fields = {
            "kind": u(8, kind),
            "size": u(32, len(payload)),
            "key": digest(key),
            "checksum": u(64, h64(payload)),
        }
        header = joined(fields, edits)
        self.data += header + u(32, checksum32(header, offset)) + payload
        self.payloads[kind, key] = payload
        self.committed = False
        if kind in TABLES:
            self.index[index_key(TABLES[kind], key)] = v(offset) + name
        if kind == RecordKind.REMOVAL:
            self.removals += 1
            for table in (Table.SESSIONS, Table.USES):
                self.index.pop(index_key(table, key), None)
        return offset

    def write_node(self, keys: list[str], path: str, nodes: bytearray) -> int:
        """Appends it to the payload of the next record, after its children. Returns its offset."""
        depth = self.depths.pop(path, len(commonprefix(keys)) if path else 0)
        edits = self.node_edits.pop(path, {})
        present, leaves = 0, 0
        children: list[bytes | int] = []
        for nibble, group in groupby(keys, lambda key: key[depth]):
            below, led = list(group), keys[0][:depth] + nibble
            present |= 1 << int(nibble, 16)
            if len(below) == 1 and led not in self.depths:
                leaves |= 1 << int(nibble, 16)
                children.append(bytes.fromhex(below[0])[depth // 2 :] + text(self.index[below[0]]))
            else:
                children.append(self.write_node(below, led, nodes))
        offset = len(self.data) + HEADER_SIZE + len(nodes)
        fields = {
            "depth": v(depth),
            "prefix": bytes.fromhex(keys[0][:depth] + "0" * (depth % 2)),
            "present": u(16, present),
            "leaves": u(16, leaves),
            "children": b"".join(v(offset - c) if isinstance(c, int) else c for c in children),
            "end": b"",
        }
        checksum = edits.pop("checksum", None)
        node = text(joined(fields, edits))
        nodes += node + (checksum or u(32, checksum32(node, offset)))
        return offset

    def commit(self, slots: tuple[int, ...] = SLOTS, **edits: bytes) -> None:
        nodes = bytearray()
        root = self.write_node(sorted(self.index), "", nodes) if self.index else 0
        self.append(RecordKind.INDEX, 0, bytes(nodes))
        self.sequence += 1
        commit = {
            "sequence": u(64, self.sequence),
            "end": u(64, len(self.data) + HEADER_SIZE + 40),
            "root": u(64, root),
            "sessions": u(64, sum(int(key[0], 16) == Table.SESSIONS for key in self.index)),
            "removals": u(64, self.removals),
        }
        counts = {name: edits[name] for name in edits.keys() & {"sessions", "removals"}}
        self.append(RecordKind.COMMIT, 0, joined(commit, counts))
        start = {"magic": MAGIC, "version": u(32, 1), "features": u(32, self.features)}
        slot = joined(start | commit, edits)
        for at in slots:
            self.data[at : at + 64] = slot + u(64, h64(slot))
        self.committed = True

    def flip(self, *offsets: int) -> None:
        for offset in offsets:
            self.data[offset] ^= 1

    def finish(self) -> bytes:
        if not self.committed:
            self.commit()
        return bytes(self.data)
