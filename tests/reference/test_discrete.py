import json

import numpy as np
import pytest

import jaxmarkov as jm


@pytest.fixture(scope="module")
def cases(reference):
    return json.loads((reference / "discrete.json").read_text())


def assert_close(actual, expected, absolute=1e-9, relative=0.0):
    np.testing.assert_allclose(actual, expected, atol=absolute, rtol=relative)


def test_roots(cases):
    for case in cases["roots"]:
        root = jm.matrix_root(case["P"], case["k"])
        converted = jm.convert(case["P"], case["k"], 1)
        assert root.status == case["status"], case["name"]
        assert (root.matrix is None) == (case["root"] is None)
        if root.matrix is not None:
            assert_close(root.matrix, case["root"])
        exact = case["root"] if case["status"] == "stochastic" else case.get("other_stochastic_root")
        assert converted.exact == (exact is not None)
        if converted.exact:
            assert_close(converted.matrix, exact)


def test_tolerant_statuses(cases):
    import jax

    from jaxmarkov.core import estimators
    from jaxmarkov.core.status import Status

    davis = jax.jit(estimators.davis)
    for case in cases["roots"]:
        if "tolerant_rule" in case:
            with jax.enable_x64():
                status = Status(int(davis(np.array(case["P"]), case["k"]).status)).name.lower()
            assert case["tolerant_rule"] == ("estimable" if status in ("ok", "negative_entries") else status)


def test_structure(cases):
    for case in cases["structure"]:
        chain = jm.Chain(case["P"], states=range(len(case["P"])))
        assert [list(map(int, members)) for members in chain.classes] == case["classes"]
        for name in ("recurrent", "periods", "transient_states", "absorbing_states"):
            assert list(map(int, getattr(chain, name))) == case[name]
        for name in (
            "stationary",
            "absorption_probabilities",
            "absorption_times",
            "mean_first_passage",
            "mean_recurrence",
        ):
            if case[name] is not None:
                assert_close(getattr(chain, name)(), case[name], 1e-12, 1e-9)


@pytest.mark.parametrize(("method", "key"), [("da", "DA"), ("wa", "WA"), ("qo", "QO"), ("mle", "EM")])
def test_generators(cases, method, key):
    for case in cases["generators"]:
        actual = jm.generator(case["counts"], case["interval"], method)
        tolerance = 1e-6 if key == "EM" else 1e-9
        assert_close(actual.intensity, case[key]["Q"], tolerance)
        assert_close(actual.loglik, case[key]["loglik"], tolerance)
        assert actual.embeddable is False


def test_mixed_intervals(cases):
    for case in cases["mixed_intervals"]:
        fit = jm.fit_discrete(counts=dict(zip(case["cycles"], case["counts"], strict=True)))
        assert fit.converged
        assert_close(fit.matrix, case["P"], 1e-6)
        assert_close(fit.loglik, case["loglik"], 1e-6)


def test_fits(cases, reference):
    for case in cases["fits"]:
        fit = jm.fit_discrete(reference / case["file"])
        assert list(fit.states) == case["states"]
        for actual, name in [
            (fit.counts[1], "counts"),
            (fit.matrix, "P"),
            (fit.loglik, "loglik"),
            (fit.se, "se"),
        ]:
            assert_close(actual, case[name])
        tests = {
            "order_0_vs_1": fit.test_order(0),
            "order_1_vs_2": fit.test_order(),
            "time_homogeneity": fit.test_time(),
        }
        for name, test in tests.items():
            for part in ("pearson", "likelihood_ratio", "df", "p_pearson", "p_likelihood_ratio"):
                assert_close(getattr(test, part), case[name][part], 0, 1e-9)


def test_the_published_rating_matrix(reference):
    path = reference / "wild" / "JLT.csv"
    monthly = jm.convert(path, 12, 1)
    assert "0.9998 to 1.0001" in " ".join(monthly.notices)
    assert monthly.matrix.min(axis=None) >= 0
    assert monthly.matrix.iloc[-1].tolist() == [0] * 7 + [1]
    assert (
        0 < monthly.error < min(jm.generator(path, method=name).error for name in ("da", "wa", "qo", "mle"))
    )
