"""format.md, "Bases"."""

from typing import NamedTuple

import numpy as np

from .arrays import Floats, Integers
from .conventions import Cursor
from .frames import Frame, read_frame
from .predictors import StoredWeights, WeightReader, read_numbers
from .range_coder import SymbolTable
from .rules import Rule, require


class BasisPlane(NamedTuple):
    number: int  # in the section
    frame: Frame
    means: Floats
    shapes: list[Floats]  # for each head, head x head


class Group(NamedTuple):
    joined: int  # tiles
    matrix: Integers  # inputs x outputs


class Basis(NamedTuple):
    planes: list[BasisPlane]
    groups: list[Group]
    joint: Integers
    chains: Integers
    levels: Integers
    tables: list[SymbolTable]


def read_shape(cursor: Cursor, head: int) -> Floats:
    shape = np.zeros((head, head), np.float32)
    shape[np.triu_indices(head)] = read_numbers(cursor, head * (head + 1) // 2, Rule.SHAPE_NUMBERS)
    require(bool(np.all(shape.diagonal() >= 2**-30)), Rule.SHAPE_DIAGONAL)
    return shape


def read_planes(cursor: Cursor, widths: list[int]) -> list[BasisPlane]:
    planes = []
    unseen = set(range(len(widths)))
    while unseen:
        number = cursor.v()
        require(number in unseen, Rule.BASIS_PLANES)
        unseen.remove(number)
        width = widths[number]
        frame = read_frame(cursor, width)
        head = cursor.at_most(256, Rule.LIMIT_HEAD)
        require(head > 0 and head % 16 == 0 and width % head == 0, Rule.HEAD)
        means = read_numbers(cursor, 1 + width, Rule.BASIS_MEANS)[1:]
        shapes = [read_shape(cursor, head) for _ in range(width // head)]
        planes.append(BasisPlane(number, frame, means, shapes))
    return planes


def read_matrix(reader: WeightReader, tiles: int) -> StoredWeights:
    require(tiles <= 256, Rule.LIMIT_MATRIX)
    return reader.read([tiles] * tiles)


def unpack_matrix(stored: StoredWeights) -> Integers:
    return np.concatenate(stored.unpack() or [np.zeros((0, 0), np.int64)], 1)


def read_table(cursor: Cursor) -> SymbolTable:
    *sides, escape = (cursor.v() for _ in range(32))
    require(escape > 0, Rule.TABLE_ESCAPE)
    rest = 4096 - 2 * sum(sides) - escape
    require(rest > 0, Rule.TABLE_REST)
    return SymbolTable([escape, *reversed(sides), rest, *sides])


def read_basis(data: bytes, widths: list[int]) -> Basis:
    coefficients = sum(widths)
    require(coefficients <= 2**19, Rule.LIMIT_COEFFICIENTS)
    cursor = Cursor(data)
    planes = read_planes(cursor, widths)

    reader = WeightReader(cursor)
    stored, joined, lacking = [], [], []
    left = coefficients // 16
    while left:
        tiles = cursor.between(1, left, Rule.GROUP_TILES)
        joined.append(cursor.at_most(tiles, Rule.GROUP_JOINED))
        lacking.append(tiles - joined[-1])
        stored.append(read_matrix(reader, tiles))
        left -= tiles
    joint = read_matrix(reader, sum(joined))

    chains = cursor.integers("<u2", coefficients // 16)
    lacking.insert(0, sum(joined))
    require(np.bincount(chains, minlength=len(lacking)).tolist() == lacking, Rule.CHAINS)
    levels = cursor.integers("i1", coefficients)
    tables = [read_table(cursor) for _ in range(25)]

    count = cursor.at_most(coefficients + 1, Rule.IMPORTANCE_COUNT)
    read_numbers(cursor, count, Rule.IMPORTANCE_NUMBERS)
    cursor.at_most(4096, Rule.AGES)
    cursor.text(4096, Rule.AGES)
    cursor.end()
    groups = list(map(Group, joined, map(unpack_matrix, stored)))
    return Basis(planes, groups, unpack_matrix(joint), chains, levels, tables)
