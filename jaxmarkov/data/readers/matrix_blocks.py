"""Split the rows of a file that holds several matrices, one below another."""

from jaxmarkov.data.readers.cells import is_number


def split_blocks(cells: list[list[str]]) -> list[set[int]]:
    """Return the row indices of each matrix in `cells`.

    A matrix ends at a row that is blank, is text, or repeats the first header. A matrix without a
    header row takes that of the one before.

    >>> rows = [["", "a", "b"], ["a", "9", "1"], ["b", "2", "8"]]
    >>> split_blocks(rows + rows)
    [{0, 1, 2}, {3, 4, 5}]
    """
    cell_counts = [sum(map(bool, row)) for row in cells]
    number_counts = [sum(map(is_number, row)) for row in cells]
    first_row, second_row, *_ = [
        row for row, count in zip(cells, number_counts, strict=True) if count > 1
    ] + [[""]] * 2
    # A header of numeric state labels names the next row, after a corner cell that is no number.
    is_numeric_header = not is_number(first_row[0]) and next(filter(None, second_row), None) in first_row[1:]
    blocks: list[set[int]] = []
    header: set[int] = set()
    body: list[int] = []
    for index, row in enumerate([*cells, None]):
        is_data = row is not None and number_counts[index] > 0 and cell_counts[index] > 1
        if is_data and not (is_numeric_header and row == first_row):
            body.append(index)
            continue
        if len(body) > 1:
            blocks.append(header | set(body))
        body = []
        if row is not None and cell_counts[index] > 1:
            header = {index}
    return blocks
