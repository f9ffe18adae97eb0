"""Real files: the same fit however a panel is saved, and rating matrices from the messages alone."""

import json
import re
import shlex

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import scipy.linalg
from typer.testing import CliRunner

import jaxmarkov as jm
from jaxmarkov.cli import app

SAVERS = {
    "excel.csv": lambda table, path: table.to_csv(path, sep=";", decimal=",", encoding="cp1252", index=False),
    "unicode.txt": lambda table, path: table.to_csv(path, sep="\t", encoding="utf-16", index=False),
    "shuffled.csv": lambda table, path: (
        table.sample(frac=1, random_state=1).rename(columns=str.upper).to_csv(path)
    ),
    "book.xlsx": lambda table, path: table.to_excel(path, startrow=3, index=False),
    "table.parquet": lambda table, path: table.to_parquet(path),
    "stata.dta": lambda table, path: table.to_stata(path, version=118),
    "sas.xpt": lambda table, path: pyreadstat.write_xport(table, str(path)),
}


def fit_cav_loglik(data, **options):
    transitions = "1->2,1->4,2->1,2->3,2->4,3->2,3->4"
    return jm.fit(
        data, **{"subject": "PTNUM", "time": "years", "state": "state", "transitions": transitions} | options
    ).loglik


@pytest.fixture(scope="module")
def cav(reference):
    return pd.read_csv(reference / "data" / "cav.csv")[["PTNUM", "years", "state"]]


@pytest.mark.parametrize("name", SAVERS)
def test_cav_in_each_format(cav, name, tmp_path):
    SAVERS[name](cav, tmp_path / name)
    assert -2 * fit_cav_loglik(tmp_path / name) == pytest.approx(3986.087, abs=1e-3)


def test_cav_in_each_layout_and_with_dates(cav):
    expected = pytest.approx(fit_cav_loglik(cav), abs=1e-4)
    wide = cav.assign(visit=cav.groupby("PTNUM").cumcount()).pivot(index="PTNUM", columns="visit")
    wide.columns = [f"{name}_{visit}" for name, visit in wide.columns]
    assert fit_cav_loglik(wide, layout="wide") == expected
    intervals = cav.join(cav.groupby("PTNUM").shift(-1).add_suffix("_next")).dropna()
    assert (
        fit_cav_loglik(intervals, stop="years_next", to_state="state_next", observation="panel") == expected
    )
    dates = pd.Timestamp("1985-01-13") + pd.to_timedelta((cav.years * 365).round(), "D")
    assert fit_cav_loglik(cav.assign(years=dates.dt.strftime("%d/%m/%Y"))) == expected


def test_conversion_is_independent_of_file_format(reference, tmp_path):
    source = reference / "wild" / "JLT.csv"
    expected = jm.convert(source, from_cycle=12, to_cycle=1).matrix.to_numpy()
    for name, save in SAVERS.items():
        if name not in ("shuffled.csv", "stata.dta", "sas.xpt"):  # which take no numbers as names
            save(pd.read_csv(source), tmp_path / name)
            assert (
                jm.convert(tmp_path / name, from_cycle=12, to_cycle=1).matrix.to_numpy().tolist()
                == expected.tolist()
            )


def run_with_remedies(reference, command, method):
    """Run a command, adding the flag that each error offers first, or offers for `method`."""
    columns = ["--subject", "CustomerId", "--time", "Date", "--state", "Rating"]
    arguments = [command, str(reference / "wild" / "rating_data_raw.csv"), *columns, "--json"]
    added_flags = []
    for _ in range(8):
        try:
            return json.loads(
                CliRunner().invoke(app, arguments + added_flags, catch_exceptions=False).stdout
            ), added_flags
        except jm.InputError as error:
            remedies = re.findall(r"\((--[^)]+)\)", str(error))
            added_flags += shlex.split(method if method in remedies else remedies[0])
    pytest.fail(f"Still rejected with {added_flags}")


@pytest.fixture(scope="module")
def ratings(reference):
    """The rating in force on each day, by customer, computed without the reader."""
    table = pd.read_csv(reference / "wild" / "rating_data_raw.csv")
    table["Date"] = pd.to_datetime(table["Date"], format="%d-%m-%Y")
    table = table.drop_duplicates(["CustomerId", "Date"], keep="last")
    days = pd.date_range(table["Date"].min(), table["Date"].max())
    daily = table.pivot(index="Date", columns="CustomerId", values="Rating").reindex(days).ffill()
    return daily.mask((daily == "D").cummax(), "D").replace("NR", np.nan)


GRADES = ["AAA", "AA+", "A+", "BBB+", "BB+", "B+", "CCC+", "D"]
DECISIONS = {"--duplicates": "last", "--withdrawn": "NR", "--after-absorbing": "cut", "--end": "2005-12-30"}


def count_transitions(ratings):
    pairs = (ratings[:-1].to_numpy().ravel(), ratings[1:].to_numpy().ravel())
    return pd.crosstab(*pairs).reindex(index=GRADES, columns=GRADES, fill_value=0).to_numpy(float, copy=True)


def check_matrix(actual, expected):
    estimate, lower, upper = (
        pd.DataFrame(actual[part]).T.loc[GRADES, GRADES].to_numpy(float)
        for part in ("estimate", "lower", "upper")
    )
    np.testing.assert_allclose(estimate, expected, atol=1e-5)
    assert ((lower >= 0) & (lower <= estimate) & (estimate <= upper) & (upper <= 1)).all()
    assert ((upper - lower)[:-1] > 0).all() and (upper - lower).max() < 0.25


def test_duration_method(reference, ratings):
    document, added_flags = run_with_remedies(reference, "fit", "--observation exact")
    assert dict(zip(added_flags[::2], added_flags[1::2], strict=True)) == DECISIONS | {
        "--observation": "exact"
    }
    years = ratings[:-1].stack().value_counts()[GRADES].to_numpy() / 365.25
    rates = count_transitions(ratings) / years[:, None] * (1 - np.eye(8))
    check_matrix(document["transition_matrix"], scipy.linalg.expm(rates - np.diag(rates.sum(axis=1))))


def test_cohort_method(reference, ratings):
    document, added_flags = run_with_remedies(reference, "fit-discrete", "--snapshots 1")
    assert dict(zip(added_flags[::2], added_flags[1::2], strict=True)) == DECISIONS | {"--snapshots": "1"}
    counts = count_transitions(ratings.loc[[f"{year}-12-30" for year in range(1999, 2006)]])
    check_matrix(document | {"estimate": document["matrix"]}, counts / counts.sum(axis=1, keepdims=True))
