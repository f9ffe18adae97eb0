"""The order of levels that a pandas, polars or Arrow categorical declares."""

import pandas as pd
import pyarrow as pa

from jaxmarkov.validation import format_label

_MAX_LEVELS = 20_000  # more categories are identifiers, whose order is not used


def get_pandas_levels(values: pd.Series) -> tuple[str, ...] | None:
    """Return the declared order of `values`, or None.

    >>> get_pandas_levels(pd.Series(pd.Categorical(["Drug"], ["Placebo", "Drug"])))
    ('Placebo', 'Drug')
    >>> get_pandas_levels(pd.Series(["stage 2", "stage 10"], dtype="category"))
    """
    if isinstance(values.dtype, pd.ArrowDtype):
        return get_arrow_levels(pa.table({"values": values}), 0)
    if not isinstance(values.dtype, pd.CategoricalDtype):
        return None
    return _select_levels(values.dtype.categories, is_ordered=bool(values.dtype.ordered))


def get_arrow_levels(table: pa.Table, index: int) -> tuple[str, ...] | None:
    """Return the declared order of column `index`, or None."""
    field = table.schema.field(index)
    if not pa.types.is_dictionary(field.type):
        return None
    values = table.column(index).combine_chunks()
    if not field.type.ordered and not {b"pandas", b"r"} & set(table.schema.metadata or ()):
        # Dictionary encoding, as in a polars Categorical, lists the values in order of appearance.
        is_polars = any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ())
        if is_polars or pd.Index(values.indices.drop_null().unique().to_numpy()).is_monotonic_increasing:
            return None
    return _select_levels(pd.Index(values.dictionary.to_pandas()), is_ordered=field.type.ordered)


def _select_levels(categories: pd.Index, is_ordered: bool) -> tuple[str, ...] | None:
    # astype("category") sorts the categories, which declares nothing: "stage 10" would precede "stage 2".
    if len(categories) > _MAX_LEVELS or (not is_ordered and categories.is_monotonic_increasing):
        return None
    return tuple(dict.fromkeys(map(format_label, categories)))
