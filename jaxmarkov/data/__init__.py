"""Readers of tables and matrices, validated histories, and formatting of output."""

from jaxmarkov.data.display import (
    format_html_table,
    format_html_text,
    format_number,
    format_text_table,
    wrap_paragraph,
)
from jaxmarkov.data.histories import KINDS, Histories
from jaxmarkov.data.labels import parse_labels, sort_naturally
from jaxmarkov.data.loading import load_histories
from jaxmarkov.data.notices import Notice, omit_identifiers
from jaxmarkov.data.output import (
    check_output,
    format_csv,
    to_json,
    to_json_value,
    write_atomically,
    write_csv,
    write_file,
)
from jaxmarkov.data.read_options import ReadOptions, format_option
from jaxmarkov.data.readers.dates import is_date
from jaxmarkov.data.readers.matrices import Matrix, read_matrix
from jaxmarkov.data.readers.table import Table, list_column_names, read_table
from jaxmarkov.validation import format_label

__all__ = [
    "KINDS",
    "Histories",
    "Matrix",
    "Notice",
    "ReadOptions",
    "Table",
    "check_output",
    "format_csv",
    "format_html_table",
    "format_html_text",
    "format_label",
    "format_number",
    "format_option",
    "format_text_table",
    "is_date",
    "list_column_names",
    "load_histories",
    "omit_identifiers",
    "parse_labels",
    "read_matrix",
    "read_table",
    "sort_naturally",
    "to_json",
    "to_json_value",
    "wrap_paragraph",
    "write_atomically",
    "write_csv",
    "write_file",
]
