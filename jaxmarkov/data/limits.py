"""Size limits on input, checked before allocation. docs/input.md lists them."""

from jaxmarkov.errors import InputError

MAX_STATES = 100
MAX_ROWS = 50_000_000
MAX_PARAMETERS = 2_000
MAX_DESIGN_CELLS = 500_000_000  # rows times design columns
MAX_COLUMNS = 20_000  # a spreadsheet holds 16,384
MAX_FILE_BYTES = 4_000_000_000  # after decompression


def check_limit(count: int, limit: int, noun: str, remedy: str) -> None:
    """Reject a `count` of `noun` (in the plural) that is above `limit`."""
    if count > limit:
        raise InputError(f"There are {count:,} {noun}, and the limit is {limit:,}. {remedy}")
