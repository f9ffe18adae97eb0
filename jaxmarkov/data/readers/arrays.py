"""Conversion of pandas and Arrow columns to the cell types that a `Column` holds."""

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmarkov.data.readers.cells import convert_to_text
from jaxmarkov.errors import InputError
from jaxmarkov.validation import format_label


def convert_array(
    values: pd.Series | pa.Array | pa.ChunkedArray, name: str
) -> tuple[np.ndarray | pa.ChunkedArray, bool]:
    """Return a column as NumPy numbers or dates or as Arrow text, and whether it is declared categorical."""
    if isinstance(values, pd.Series):
        if isinstance(values.dtype, np.dtype) and values.dtype.kind in "biufMm":
            return values.to_numpy(), False
        try:
            values = pa.array(values, from_pandas=True)
        except pa.ArrowException, OverflowError:  # numbers mixed with text, or objects unknown to Arrow
            return _format_labels(values), False
    if isinstance(values, pa.Array):
        values = pa.chunked_array([values])
    categorical = pa.types.is_dictionary(values.type)
    if categorical:
        combined = values.combine_chunks()
        levels = convert_array(combined.dictionary, name)[0]
        values = (pa.chunked_array([levels]) if isinstance(levels, np.ndarray) else levels).take(
            combined.indices
        )
    arrow_type = values.type
    if pa.types.is_nested(arrow_type):
        raise InputError(f"Column {name!r} holds lists or records. Give one value in each cell.")
    if (
        isinstance(arrow_type, pa.BaseExtensionType)
        or "binary" in str(arrow_type)
        or pa.types.is_boolean(arrow_type)
    ):
        return _format_labels(values.to_pandas()), categorical
    is_temporal = (
        pa.types.is_date(arrow_type) or pa.types.is_timestamp(arrow_type) or pa.types.is_duration(arrow_type)
    )
    is_complete_integer = pa.types.is_integer(arrow_type) and not values.null_count
    if is_temporal or is_complete_integer or pa.types.is_floating(arrow_type):
        return values.to_numpy(), categorical
    return values.cast(pa.string()), categorical


def _format_labels(values: pd.Series) -> pa.ChunkedArray:
    texts = [
        None if is_missing else format_label(value)
        for value, is_missing in zip(values, values.isna(), strict=True)
    ]
    return convert_to_text(texts)
