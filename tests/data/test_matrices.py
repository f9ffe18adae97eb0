import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmarkov import InputError
from jaxmarkov.data import read_matrix

P = np.array([[0.875, 0.125, 0], [0.25, 0.5, 0.25], [0, 0, 1]])


def build_frame(labels):
    return pd.DataFrame(P, labels, labels)


SAVED = {
    "labels on both sides": lambda f: f.to_csv(),
    "a named corner": lambda f: f.to_csv(index_label="from \\ to"),
    "header only": lambda f: f.to_csv(index=False),
    "no corner, as from R": lambda f: f.to_csv(index_label=False),
    "aligned": lambda f: f.to_string(),
    "decimal commas": lambda f: f.to_csv(sep=";", decimal=","),
    "title and source": lambda f: f"Annual matrix, 2020\n\n{f.to_csv()}\nSource: registry\n",
    "caption over the columns": lambda f: f",To,,\n{f.to_csv(index_label='From')}",
    "percent signs": lambda f: f.map("{:.1%}".format).to_csv(),
    "empty zeros": lambda f: f.mask(f == 0).to_csv(),
    "dashes": lambda f: f.mask(f == 0).to_csv(na_rep="-"),
    "columns in another order": lambda f: f.iloc[:, ::-1].to_csv(),
    "totals": lambda f: pd.concat([f, f.sum().to_frame("Total").T]).assign(Total=1).to_csv(),
    "labels down the side": lambda f: f.to_csv(header=False),
    "numbered rows": lambda f: f.reset_index(drop=True).to_csv(),
    "fractions": lambda f: f.to_csv().replace("0.25", "1/4"),
    "remarks": lambda f: f.assign(note="checked").to_csv(),
    "row numbers": lambda f: f.rename_axis("from").reset_index().to_csv(),
}


@pytest.mark.parametrize("labels", [("well", "ill", "dead"), ("1", "2", "3"), ("0", "1-5", "6+")])
@pytest.mark.parametrize("name", SAVED)
def test_matrix_layouts_round_trip(name, labels):
    matrix = read_matrix(io.StringIO(SAVED[name](build_frame(labels))))
    assert matrix.values.tolist() == P.tolist()
    assert matrix.rows == matrix.columns == labels
    assert matrix.labelled


@pytest.mark.parametrize(
    "source",
    [
        P,
        P.tolist(),
        pd.DataFrame(P),
        pl.DataFrame(P),
        io.StringIO(pd.DataFrame(P).to_csv(header=False, index=False)),
        io.StringIO(pd.DataFrame(P).to_csv(header=False, index=False, sep=";", decimal=",")),
        io.StringIO("\n".join(" ".join(f"{value:.6e}" for value in row) for row in P)),
    ],
)
def test_unlabelled_matrix_gets_numbered_states(source):
    matrix = read_matrix(source)
    assert (matrix.values.tolist(), matrix.rows, matrix.labelled) == (P.tolist(), ("1", "2", "3"), False)


def test_matrix_is_read_from_each_source_type(tmp_path):
    table = build_frame(["well", "ill", "dead"])
    table.to_excel(tmp_path / "p.xlsx", startrow=2, startcol=1)
    table.to_parquet(tmp_path / "p.parquet")
    table.to_csv(tmp_path / "p.csv", header=False)
    table.to_stata(tmp_path / "p.dta")
    long = table.reset_index()
    for source in [*tmp_path.iterdir(), table, long, pl.from_pandas(long), table.to_dict()]:
        matrix = read_matrix(source)
        assert (matrix.values.tolist(), matrix.columns) == (P.tolist(), ("well", "ill", "dead"))


@pytest.mark.parametrize("name", ["p.xlsx", "p.csv"])
@pytest.mark.parametrize(
    "cells", [np.s_[0, 1], np.s_[1, 0], np.s_[2, 2], np.s_[0], np.s_[1], np.s_[2], np.s_[:, 0], np.s_[:, 2]]
)
def test_formula_error_cell_is_rejected(tmp_path, name, cells):
    table = build_frame(["well", "ill", "dead"]).astype(object)
    table.iloc[cells] = "#REF!"
    (table.to_csv if name == "p.csv" else table.to_excel)(tmp_path / name)
    with pytest.raises(InputError, match=r"Row \d, column \d .*#REF!"):
        read_matrix(tmp_path / name)


def test_matrix_may_omit_absorbing_row():
    for text in (build_frame(list("abc"))[:2].to_csv(), build_frame([1, 2, 3])[:2].to_csv(index=False)):
        matrix = read_matrix(io.StringIO(text))
        assert matrix.values.tolist() == P[:2].tolist()
        assert matrix.rows == matrix.columns[:2]


@given(
    st.integers(2, 4).flatmap(
        lambda n: st.lists(st.lists(st.integers(0, 9), min_size=n, max_size=n), min_size=n, max_size=n)
    )
)
def test_counts_without_labels_keep_their_first_row(counts):
    text = "\n".join(",".join(map(str, row)) for row in counts)
    assert read_matrix(io.StringIO(text)).values.tolist() == counts


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (io.StringIO(",a,b\na,0.9,O.1\nb,0,1"), "Row 2, column 3.*'O.1'"),
        (io.StringIO(",a,b\na,0.9,#REF!\nb,0,1"), "#REF!"),
        (io.StringIO(",a,b\na,0.9,0.1\na,0,1"), "repeated"),
        (io.StringIO("just words"), "no matrix"),
        (io.StringIO("1,2\n" * 2000), "limit"),
        (io.StringIO("from;a;b\na;1.250;30\nb;4;200"), "decimals or thousands"),
        (io.StringIO("from;a;b\na;1,250;30\nb;4;200"), "decimals or thousands"),
        ([[1, 0], [1]], "as many"),
        ([[1, np.nan], [0, 1]], "Row 1, column 2"),
        ([1, 0], "shape"),
    ],
)
def test_malformed_input_error_names_cause(source, message):
    with pytest.raises(InputError, match=message):
        read_matrix(source)
