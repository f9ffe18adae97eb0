"""Invalid input raises `InputError` with a message that names the cause."""

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm

MISCLASSIFIED = {"misclassification": ["a->b"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariate": "x"}, "Did you mean 'covariates'"),
        ({"covariates": "y"}, "Unknown column 'y'"),
        ({"covariates": "x +"}, "Cannot read the formula"),
        ({"covariates": "I(x^2)"}, "write a power with"),
        ({"covariates": "factor(x)"}, "write C"),
        ({"weights": [1, 2]}, "name of a column"),
        ({"covariates": "state ~ x"}, "one-sided"),
        ({"covariates": "log(z)"}, r"not finite at subject \d+ \(row \d+\)"),
        ({"covariates": {"d->a": "x"}}, "Unknown transition"),
        ({"transitions": ["a-b"]}, "quotes"),
        ({"transitions": ["a->a"]}, "implied"),
        ({"transitions": []}, "empty"),
        ({"transitions": "a->b,a->d,b->d"}, r"forbids: b->a, at subject \d+ \(row \d+\).*misclassification"),
        (
            {"transitions": "a->b,b->a,b->d", "observation": "exact", "exact_entry": None},
            "not adjacent: a->d",
        ),
        ({"transitions": "a->b,b->a", "exact_entry": None}, "Unknown state 'd'.*censored"),
        ({"exact_entry": "b"}, "absorbing"),
        ({"censored": {"a": ["b"]}}, "also a state"),
        ({"censored": {"99": ["a", "c"]}}, "Unknown state 'c'"),
        ({"equal": [["a->b"]]}, "at least two"),
        ({"fixed": {"a->b:x": 0}}, "Unknown parameter"),
        ({"fixed": {"a->b": np.nan}}, "finite number"),
        ({"fixed": {"a->b": 0, "b->a": 1}, "equal": ["a->b", "b->a"]}, "another value"),
        ({"start_values": {"a->c": 0}}, "Unknown parameter"),
        ({"weights": "z"}, "not negative"),
        ({"weights": "age"}, "one value for each subject"),
        ({"weights": "kind"}, "must hold numbers"),
        ({"cluster": "kind"}, "only one cluster"),
        ({"breaks": ["soon"]}, "A break"),
        ({"breaks": range(600)}, "limit is 2,000"),
        ({"known": "x"}, "only with"),
        ({**MISCLASSIFIED, "known": "site"}, "0 or 1"),
        ({**MISCLASSIFIED, "initial": {"a": 0.5}}, "sum to 1"),
        ({**MISCLASSIFIED, "transitions": None}, "true `transitions`"),
        ({**MISCLASSIFIED, "method": "partition"}, "known states"),
        ({"method": "exact"}, "mle, partition, approximate"),
    ],
)
def test_invalid_options_raise_input_error(fitted, table, options, message):
    with pytest.raises(jm.InputError, match=message):
        fitted(table, **options)


def test_conflicting_rows_are_listed_and_resolved_by_option(plain, fitted, table):
    duplicate = table.head(1).assign(state="b" if table["state"][0] == "a" else "a")
    after_death = table[table["state"] == "d"].head(1).assign(time=9.0, state="a")
    for extra, remedy in (duplicate, {"duplicates": "first"}), (after_death, {"after_absorbing": "cut"}):
        conflicting = pd.concat([table, extra])
        with pytest.raises(jm.InputError, match=f"subject {extra['subject'].item()}.*{next(iter(remedy))}"):
            fitted(conflicting)
        assert fitted(conflicting, **remedy).loglik == pytest.approx(plain.loglik)


def test_data_without_transitions_raise_input_error(table):
    with pytest.raises(jm.InputError, match="No subject changes state"):
        jm.fit(table.assign(state="a"))
    with pytest.raises(jm.InputError, match="two"):
        jm.fit(table.drop_duplicates("subject"))


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda fit: fit.transition_matrix(-1), "`t` must be a non-negative number"),
        (lambda fit: fit.transition_matrix("1,2"), "sequence of them"),
        (lambda fit: fit.transition_matrix(np.inf), "finite"),
        (lambda fit: fit.sojourn({"x": "high"}), "needs a number"),
        (lambda fit: fit.sojourn("everyone"), "population"),
        (lambda fit: fit.sojourn(pd.DataFrame({"y": [1]})), "none of the model's covariates"),
        (lambda fit: fit.sojourn(level=95), "between 0 and 1"),
        (lambda fit: fit.sojourn(ci="normal"), "Unknown keyword 'ci'"),
        (lambda fit: fit.sojourn(interval="normal"), "auto, delta, profile, simulation, bootstrap"),
        (lambda fit: fit.survival(1, advance="y"), "numeric covariate in `advance`"),
        (lambda fit: fit.occupancy(1, initial="c"), "Unknown state 'c'"),
        (lambda fit: fit.length_of_stay(rewards=[1, 2]), "each of the 3 states"),
        (lambda fit: fit.length_of_stay(discount=-1), "negative"),
        (lambda fit: fit.first_passage([]), "state to reach"),
        (lambda fit: fit.prevalence([-5, 1]), "Nobody"),
        (lambda fit: fit.misclassification(), "no `misclassification`"),
        (lambda fit: fit.profile("a->c"), "Unknown parameter"),
        (lambda fit: fit.likelihood_ratio("fit.jmfit"), "another result"),
        (lambda fit: fit.bootstrap(0), "at least 2"),
    ],
)
def test_invalid_prediction_arguments_raise_input_error(by_x, predict, message):
    with pytest.raises(jm.InputError, match=message):
        predict(by_x)
