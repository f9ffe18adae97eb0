"""Detection of the labels in the first row and the first column of a matrix."""

from jaxmarkov.data.readers.cells import is_number
from jaxmarkov.data.readers.margins import is_total_label
from jaxmarkov.data.readers.missing import MISSING
from jaxmarkov.validation import format_label

ZERO_SPELLINGS = ("", "-", "–", "—", ".")


def is_consecutive(names: list[str]) -> bool:
    """Return whether labels are 1, 2, ... or 0, 1, ..."""
    return any(names == [str(start + step) for step in range(len(names))] for start in (0, 1))


def detect_header(rows: list[list[str]], column_indices: list[int] | None = None) -> bool:
    """Return whether the top row holds labels, which may be numbers."""
    first_row = rows[0] if column_indices is None else [rows[0][column] for column in column_indices]
    # The last row may hold totals, under any label.
    if len(rows) > 3 and not is_number(first_row[0]) and rows_start_with_labels(first_row[1:], rows[1:-1]):
        return True
    if any(
        cell not in ZERO_SPELLINGS and cell not in MISSING and not is_number(cell) for cell in first_row[1:]
    ):
        word_count = sum(not is_number(cell) for cell in first_row[1:] if cell)
        return (
            2 * word_count > len(first_row) - 1
            or len(rows) > len(first_row)
            or rows_start_with_labels(first_row[1:], rows[1:])
        )
    has_row_numbers = len(rows) > 2 and is_consecutive([row[0] for row in rows[1:]]) and all(first_row[1:])
    if (has_row_numbers or rows_start_with_labels(first_row[1:], rows[1:])) and not is_number(first_row[0]):
        return True
    if not all(format_label(cell).isdigit() for cell in first_row) or len(set(first_row)) < len(first_row):
        return False
    # Distinct integers are labels if there is an extra row, or if they are consecutive above decimals.
    is_numbered = is_consecutive(list(map(format_label, first_row)))
    has_decimals = any(
        not format_label(cell).isdigit() for row in rows[1:] for cell in row if is_number(cell)
    )
    return len(rows) == len(first_row) + 1 or (is_numbered and has_decimals and len(first_row) > 2)


def rows_start_with_labels(names: list[str], rows: list[list[str]]) -> bool:
    """Return whether the rows begin with distinct labels from among `names`."""
    row_labels = [format_label(next(filter(None, row), "")) for row in rows]
    row_labels = [name for name in row_labels if not is_total_label(name)]
    is_distinct = len(set(row_labels)) == len(row_labels) >= max(len(names) - 2, 1) and len(
        set(names)
    ) == len(names)
    return is_distinct and set(row_labels) <= set(map(format_label, names))
