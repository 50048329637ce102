"""Cells for a prompt's subjects that agree with its "left of" and "above"."""

import math

from imgx.expand.subjects import Relation, Subject

Box = tuple[int, int, int, int]  # top, left, bottom, right

_FRAME = (40, 40, 960, 960)


def place(
    copies: dict[Subject, int], relations: list[Relation], hosts: dict[Subject, Subject]
) -> dict[Subject, list[Box]]:
    """Subjects that are related form a block. Blocks share the frame, and a subject's copies share its cell.

    Lettering that has a host lies across the middle of it.
    """
    hosts = {lettering: host for lettering, host in hosts.items() if host in copies}
    blocks = _blocks([subject for subject in copies if subject not in hosts], relations)
    cells = {}
    for block, area in zip(blocks, _grid(_FRAME, len(blocks)), strict=True):
        rows, columns = (sorted({spot[axis] for spot in block.values()}) for axis in (0, 1))
        for subject, (y, x) in block.items():
            cell = _cell(area, rows.index(y), len(rows), columns.index(x), len(columns))
            cells[subject] = [_trimmed(box, subject) for box in _grid(cell, copies[subject])]
    for lettering, host in hosts.items():
        cells[lettering] = [_cell(cells[host][0], 1, 3, 0, 1)]
    return cells


def _blocks(subjects: list[Subject], relations: list[Relation]) -> list[dict[Subject, tuple[int, int]]]:
    """Each block gives the (y, x) of its subjects, in steps."""
    leading_to = {relation.second: relation for relation in relations}
    blocks: list[dict[Subject, tuple[int, int]]] = []
    for subject in subjects:
        relation = leading_to.get(subject)
        if not (relation and blocks and relation.first in blocks[-1]):
            blocks.append({subject: (0, 0)})
            continue
        block, step = blocks[-1], 1 if relation.ordered[1] is subject else -1
        y, x = block[relation.first]
        while (y, x) in block.values():
            y, x = (y, x + step) if relation.axis else (y + step, x)
        block[subject] = (y, x)
    return blocks


def _grid(area: Box, count: int) -> list[Box]:
    top, left, bottom, right = area
    columns = min(count, math.ceil(math.sqrt(count * (right - left) / max(bottom - top, 1))))
    rows = math.ceil(count / columns)
    return [_cell(area, n // columns, rows, n % columns, columns) for n in range(count)]


def _cell(area: Box, row: int, rows: int, column: int, columns: int) -> Box:
    top, left, bottom, right = area
    height, width = (bottom - top) // rows, (right - left) // columns
    return top + row * height, left + column * width, top + (row + 1) * height, left + (column + 1) * width


def _trimmed(cell: Box, subject: Subject) -> Box:
    """A square about the cell's centre, or a wide strip for lettering."""
    top, left, bottom, right = cell
    height = min(bottom - top, (right - left) // (2 if subject.quoted else 1))
    width = right - left if subject.quoted else height
    down, across = (bottom - top - height) // 2, (right - left - width) // 2
    return top + down, left + across, bottom - down, right - across
