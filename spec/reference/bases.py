"""format.md, "Bases" and "Wide bases"."""

from typing import NamedTuple

import numpy as np

from .arrays import Floats, Integers, wrap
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


class Matrix(NamedTuple):
    joined: int  # tiles
    weights: Integers  # inputs x outputs


class Basis(NamedTuple):
    """A square basis is given as a wide one would be: its joint matrix is the last."""

    wide: bool
    planes: list[BasisPlane]
    matrices: list[Matrix]
    chains: Integers
    levels: Integers
    tables: list[SymbolTable]


class StoredMatrix(NamedTuple):
    inputs: int  # tiles
    joined: int
    scale: int
    weights: StoredWeights

    def unpack(self) -> Matrix:
        weights = np.concatenate(self.weights.unpack() or [np.zeros((0, 0), np.int64)], 1)
        return Matrix(self.joined, wrap(weights * self.scale, 16))


def shapes_of(entries: Floats, head: int) -> list[Floats]:
    require(bool(np.all(np.abs(entries) <= 2**30)), Rule.SHAPE_NUMBERS)
    triangles = entries.reshape(-1, head * (head + 1) // 2)
    shapes = np.zeros((len(triangles), head, head), np.float32)
    rows, columns = np.triu_indices(head)
    shapes[:, rows, columns] = triangles
    require(bool(np.all(shapes.diagonal(0, 1, 2) >= 2**-30)), Rule.SHAPE_DIAGONAL)
    return list(shapes)


def read_planes(reader: WeightReader, widths: list[int], wide: bool) -> list[BasisPlane]:
    cursor, planes = reader.cursor, []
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
        count = width * (head + 1) // 2
        if wide:
            entries = (reader.read_count(count).numbers() << 16).astype(np.int32).view(np.float32)
        else:
            entries = cursor.floats(count)
        planes.append(BasisPlane(number, frame, means, shapes_of(entries, head)))
    return planes


def read_square_matrices(reader: WeightReader, tiles: int) -> tuple[list[StoredMatrix], Integers]:
    """With the chains."""

    def square(size: int, joined: int) -> StoredMatrix:
        require(size <= 256, Rule.LIMIT_MATRIX)
        return StoredMatrix(size, joined, 1, reader.read([size] * size))

    cursor, groups, left = reader.cursor, [], tiles
    while left:
        size = cursor.between(1, left, Rule.GROUP_TILES)
        groups.append(square(size, cursor.at_most(size, Rule.GROUP_JOINED)))
        left -= size
    joint = square(sum(group.joined for group in groups), 0)
    chains = cursor.integers("<u2", tiles)
    return [*groups, joint], np.where(chains == 0, len(groups), chains - (chains <= len(groups)))


def read_wide_matrices(reader: WeightReader, tiles: int) -> tuple[list[StoredMatrix], Integers]:
    """With the chains."""
    cursor, matrices, queued, taken = reader.cursor, [], tiles, 0
    while queued > 0:
        outputs = cursor.between(1, queued, Rule.MATRIX_OUTPUTS)
        require(outputs <= 256, Rule.LIMIT_MATRIX)
        taken += outputs
        require(taken <= 4 * tiles, Rule.LIMIT_OUTPUTS)
        inputs = cursor.at_most(outputs, Rule.MATRIX_INPUTS)
        joined = cursor.at_most(inputs, Rule.MATRIX_INPUTS)
        matrices.append(StoredMatrix(inputs, joined, cursor.u(8), reader.read([inputs] * outputs)))
        queued += joined - outputs
    count = tiles + sum(matrix.inputs - matrix.joined for matrix in matrices)
    return matrices, cursor.integers("<u4", count)


def read_table(cursor: Cursor) -> SymbolTable:
    *sides, escape = (cursor.v() for _ in range(32))
    require(escape > 0, Rule.TABLE_ESCAPE)
    rest = 4096 - 2 * sum(sides) - escape
    require(rest > 0, Rule.TABLE_REST)
    return SymbolTable([escape, *reversed(sides), rest, *sides])


def read_basis(data: bytes, widths: list[int], wide: bool) -> Basis:
    places = sum(widths)
    if wide:
        require(places <= 2**21, Rule.LIMIT_WIDE_PLACES)
    else:
        require(places <= 2**19, Rule.LIMIT_COEFFICIENTS)
    cursor = Cursor(data)
    reader = WeightReader(cursor)
    planes = read_planes(reader, widths, wide)

    stored, chains = (read_wide_matrices if wide else read_square_matrices)(reader, places // 16)
    lacking = [matrix.inputs - matrix.joined for matrix in stored] + [1] * (wide * places // 16)
    wanted = np.repeat(np.arange(len(lacking)), lacking)
    require(np.array_equal(np.sort(chains), wanted), Rule.CHAINS)
    coefficients = 16 * len(chains)
    levels = cursor.integers("i1", coefficients)
    tables = [read_table(cursor) for _ in range(25)]

    count = cursor.at_most(coefficients + 1, Rule.IMPORTANCE_COUNT)
    read_numbers(cursor, count, Rule.IMPORTANCE_NUMBERS)
    cursor.at_most(4096, Rule.AGES)
    cursor.text(4096, Rule.AGES)
    cursor.end()
    return Basis(wide, planes, [matrix.unpack() for matrix in stored], chains, levels, tables)
