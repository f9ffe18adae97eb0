"""Totals, stacked matrices and reader options, in every function that reads a matrix."""

import io

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov.data import read_matrix

COUNTS = np.array([[52, 17, 3], [9, 44, 21], [2, 13, 65]])
TABLES = [pd.DataFrame(COUNTS, names, names) for names in (["a", "b", "c"], [1, 2, 3])]


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("name", ["N", "All", "Yhteensä", "99"])
@pytest.mark.parametrize("has_row", [False, True])
@pytest.mark.parametrize("position", [None, 0, 3])
def test_totals_are_found_by_their_values(table, name, has_row, position):
    table = table.copy()
    if position is not None:
        table.insert(position, name, table.sum(axis=1))
    if has_row:
        table.loc["Kaikki" if position == 0 else name] = table.sum()
    for source in (table, io.StringIO(table.to_csv())):
        assert jm.fit_discrete(counts=source).counts[1].to_numpy().tolist() == COUNTS.tolist()


@pytest.mark.parametrize("text", [",a,b,c\na,2,1,3\nb,1,1,2", ",a,b,c\na,1,1,2\nb,1,1,2\nc,2,2,4"])
def test_small_table_that_matches_by_coincidence_needs_states(text):
    with pytest.raises(jm.InputError, match="`states`"):
        jm.fit_discrete(counts=io.StringIO(text))
    for states in (("a", "b"), ("a", "b", "c")):
        assert jm.fit_discrete(counts=io.StringIO(text), states=states).states == states


def test_probabilities_and_rates_that_match_are_not_totals():
    assert len(jm.Chain([[0.3, 0.2, 0.5], [0.1, 0.4, 0.5]]).states) == 3
    assert len(jm.Process([[0, 0.123, 0.123], [0.257, 0, 0.257]]).states) == 3
    assert len(jm.Process(0.123 * (1 - np.eye(3))).states) == 3


def test_sample_sizes_beside_percentages_are_refused():
    with pytest.raises(jm.InputError, match="sample sizes"):
        jm.fit_discrete(counts=io.StringIO(",a,b,N\na,90.5,9.5,231\nb,20,80,145"))


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("separator", ["", "\n", "\nSecond year\n"])
def test_block_selects_a_stacked_matrix(table, separator):
    text = table.to_csv() + separator + (table + 1).to_csv()
    for block in (1, 2):
        assert read_matrix(io.StringIO(text), block=block).values.tolist() == (COUNTS + block - 1).tolist()
    for block in (None, 0, 3):
        with pytest.raises(jm.InputError, match="block"):
            read_matrix(io.StringIO(text), block=block)


@pytest.mark.parametrize(
    "read",
    [
        lambda source, **options: jm.convert(source, 1, 1, **options).matrix,
        lambda source, **options: jm.matrix_root(source, 1, **options).matrix,
        lambda source, **options: jm.Chain(source, **options).matrix,
        lambda source, **options: jm.fit_discrete(counts=source, **options).matrix,
    ],
)
def test_functions_take_reader_options(read):
    text = ";a;b\na;1;0\nb;0;1\n\n;a;b\na;0,625;0,375\nb;0,125;0,875"
    assert read(io.StringIO(text), decimal=",", block=2).loc["a", "b"] == 0.375
    with pytest.raises(jm.InputError, match="Remove snapshots"):
        read(io.StringIO(text), snapshots=1)


@pytest.mark.parametrize("table", TABLES)
def test_counts_passed_as_data_are_refused(table):
    for source in (table, io.StringIO(table.to_csv()), COUNTS, COUNTS.tolist()):
        with pytest.raises(jm.InputError, match="`counts`"):
            jm.fit_discrete(source)
    assert jm.fit_discrete([[1, 2, 3], [2, 2, 3], [1, 1, 2]]).states == ("1", "2", "3")


@pytest.mark.parametrize("number", ["1,250", "1.250"])
def test_ambiguous_decimal_mark_requires_decimal(number):
    with pytest.raises(jm.InputError, match="decimals or thousands"):
        jm.generator(io.StringIO(f";a;b\na;{number};3\nb;4;5"))


def test_missing_code_zero_applies_to_sequences():
    fit = jm.fit_discrete(np.array([[1, 2, 1, 0], [2, 2, 0, 0]]), missing=0)
    assert fit.matrix.to_numpy().tolist() == [[0, 1], [0.5, 0.5]]
