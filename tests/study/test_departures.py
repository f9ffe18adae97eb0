"""Sojourn distributions, frailty and changing rates against closed forms, and their true values."""

import numpy as np
import pytest
from scipy import integrate, special, stats

import jaxmarkov as jm
from jaxmarkov.study import Cohort, Estimand
from jaxmarkov.study.config import read_study
from jaxmarkov.study.design import build_cells
from jaxmarkov.study.plan import Plan
from jaxmarkov.study.sampling.sampler import Sampler
from jaxmarkov.study.specs import parse_estimators

SUBJECT_COUNT = 60_000
TIMES = np.arange(5.0)
RATIO = 0.5
# Competing risks with a total rate of 0.4. Treatment multiplies both hazards by `RATIO`.
RISKS = jm.Process([[0, 0.3, 0.1], [0, 0, 0], [0, 0, 0]], states=["well", "ill", "dead"])
COHORT = Cohort(RISKS, {"treated": RATIO})
WEIBULL_HAZARD = (0.4 * special.gamma(1 + 1 / 1.7) * TIMES) ** 1.7
CHANGED_HAZARD = 0.4 * (np.minimum(TIMES, 1.5) + 3 * np.clip(TIMES - 1.5, 0, 1))


def compute_lognormal_survival(hazard):
    frailty = stats.lognorm(np.sqrt(np.log(2)), scale=1 / np.sqrt(2))  # mean 1, variance 1
    return integrate.quad_vec(lambda z: np.exp(-z * hazard) * frailty.pdf(z), 0, np.inf)[0]


# The factors, and the probability of being well at `TIMES` for a hazard ratio.
SURVIVAL = {
    "weibull": ({"sojourn_shape": 1.7}, lambda ratio: np.exp(-ratio * WEIBULL_HAZARD)),
    "gamma": (
        {"sojourn_shape": {"well": 0.4}, "sojourn_distribution": "gamma"},
        lambda ratio: stats.gamma.sf(TIMES, 0.4, scale=2.5 / 0.4) ** ratio,
    ),
    "gamma frailty": ({"frailty_variance": 2}, lambda ratio: (1 + 2 * 0.4 * ratio * TIMES) ** -0.5),
    "lognormal frailty": (
        {"frailty_variance": 1, "frailty_distribution": "lognormal"},
        lambda ratio: compute_lognormal_survival(0.4 * ratio * TIMES),
    ),
    "weibull with frailty": (
        {"sojourn_shape": 1.7, "frailty_variance": 0.5},
        lambda ratio: (1 + 0.5 * ratio * WEIBULL_HAZARD) ** -2,
    ),
    "changes": ({"rate_changes": {1.5: 3, 2.5: 0}}, lambda ratio: np.exp(-ratio * CHANGED_HAZARD)),
    "trend": (
        {"rate_trend": {"well->ill": 0.5, "well->dead": 2}},
        lambda ratio: np.exp(-ratio * (0.3 * (1 - 0.5**TIMES) + 0.1 * (2**TIMES - 1)) / np.log(2)),
    ),
}


def draw_visits(truth, **factors):
    (cell,) = build_cells(truth, {"subjects": SUBJECT_COUNT, "initial": "well"} | factors)
    visits = Sampler(cell, 0).sample_visits(np.zeros(1, int))
    return visits.time[0, :SUBJECT_COUNT], visits.state[0, :SUBJECT_COUNT]


def assert_proportions(is_event, expected):
    error = np.sqrt(expected * (1 - expected) / len(is_event))
    np.testing.assert_array_less(np.abs(is_event.mean(axis=0) - expected), 4 * error + 1e-9)


def compute_true_values(estimands=None, true_values=None, **factors):
    cells = build_cells(COHORT, factors, true_values)
    plan = Plan(cells, parse_estimators("mle"), estimands, 0, 0.95)
    return [plan.targets[cell.truth].true for cell in plan.cells]


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in ("weibull", "gamma frailty") else pytest.mark.slow) for x in SURVIVAL],
)
def test_survival_matches_closed_form(name):
    factors, compute_survival = SURVIVAL[name]
    _, state = draw_visits(COHORT, **factors)
    for arm, ratio in zip(np.split(state, 2), (1, RATIO), strict=True):
        assert_proportions(arm == 0, compute_survival(ratio))


def test_cumulative_incidence_with_changes_and_trend_matches_differential_equation(process):
    def compute_derivative(time, probabilities):
        rates = np.array([[0, 0.4 * (2 if time > 1.5 else 1), 0.1], [0.2, 0, 0.3 * 1.4**time], [0, 0, 0]])
        return probabilities @ (rates - np.diag(rates.sum(axis=1)))

    expected = integrate.solve_ivp(compute_derivative, (0, 4), [1.0, 0, 0], t_eval=TIMES, rtol=1e-8).y
    _, state = draw_visits(process, rate_changes={1.5: {"well->ill": 2}}, rate_trend={"ill->dead": 1.4})
    for index in range(3):
        assert_proportions(state == index, expected[index])


@pytest.mark.slow
def test_weibull_clock_resets_at_each_transition(process):
    rng = np.random.default_rng(0)
    rates = np.array([[0, 0.4, 0.1], [0.2, 0, 0.3]])
    shapes = np.array([2.0, 0.7])
    expected = np.zeros((400_000, 5), int)
    time = np.zeros(len(expected))
    state = np.zeros(len(expected), int)
    while (active := np.flatnonzero((state < 2) & (time < 4))).size:
        shape = shapes[state[active]]
        time[active] += rng.weibull(shape) / (0.5 * special.gamma(1 + 1 / shape))
        edges = np.cumsum(rates[state[active]], axis=1) / 0.5
        state[active] = (rng.random((len(active), 1)) > edges).sum(axis=1)
        expected[active] = np.where(time[active, None] <= TIMES, state[active, None], expected[active])
    _, actual = draw_visits(process, sojourn_shape={"well": 2, "ill": 0.7})
    for index in range(3):
        assert_proportions(actual == index, (expected == index).mean(axis=0))


@pytest.mark.slow
@pytest.mark.parametrize("factors", [{"sojourn_shape": 0.3}, {"frailty_variance": 2}, {"rate_trend": 2}])
def test_exact_records_hold_every_jump(factors):
    recurrent = jm.Process([[0, 1], [2, 0]], states=["well", "ill"])
    (cell,) = build_cells(recurrent, {"subjects": 2000, "observation": "exact"} | factors)
    last_times = Sampler(cell, 0).build_table(0).groupby("subject")["time"].last()
    assert (last_times == 4).all()


def test_only_defined_estimands_have_true_values():
    np.testing.assert_allclose(compute_true_values(sojourn_shape=2), [[RATIO, RATIO]])
    np.testing.assert_allclose(compute_true_values("sojourn", sojourn_shape=2), [[2.5]])
    np.testing.assert_allclose(compute_true_values("rates", sojourn_shape=1), [[0.3, 0.1]])
    np.testing.assert_allclose(compute_true_values("rates", frailty_variance=1), [[0.3, 0.1]])
    effect = Estimand(lambda model: model.effects[0, 0, 1])
    np.testing.assert_allclose(compute_true_values(effect, sojourn_shape=2), [[np.log(RATIO)]])
    survival = Estimand("survival", t=1, at={"treated": 0})
    for estimand in ("rates", "probabilities", Estimand(lambda model: model.matrix[0, 0]), survival):
        with pytest.raises(jm.InputError, match=r"has no true value.*State it in `true_values`"):
            compute_true_values(estimand, sojourn_shape=2)


def test_stated_true_values_apply_by_cell():
    expected = np.log([[0.3, 0.1], [0.6, 0.2]])
    function = lambda sojourn_shape: {"rates": np.array([0.3, 0.1]) * sojourn_shape}  # noqa: E731
    tables = [{"rates": "nominal"}, {"sojourn_shape": 2, "rates": {"well->dead": 0.2, "well -> ill": 0.6}}]
    for true_values in (function, tables):
        np.testing.assert_allclose(
            compute_true_values("log_rates", true_values, sojourn_shape=[1, 2]), expected
        )


def test_contrast_combines_stated_true_values():
    contrast = Estimand("rates", contrast={"well->ill": 1, "well->dead": -1})
    np.testing.assert_allclose(compute_true_values(contrast, frailty_variance=1), [[3]])
    np.testing.assert_allclose(compute_true_values(contrast, {"rates": [0.5, 0.1]}, sojourn_shape=2), [[5]])


@pytest.mark.slow
def test_study_from_toml_omits_element_without_true_value(tmp_path):
    path = tmp_path / "study.toml"
    path.write_text("""
        sojourn_shape = [1.5]
        dropout = [0, { ill = 0.2 }]
        estimands = ["rates"]
        replicates = 8
        common_random_numbers = true
        true_values = { rates = { "well->ill" = 0.25 } }
        truth = { states = ["well", "ill", "dead"], intensity = [[0, 0.3, 0], [0, 0, 0.4], [0, 0, 0]] }
    """)
    result = jm.study(**read_study(path))
    table = result.performance
    assert table["dropout"].tolist() == ["0", "0", "ill=0.2", "ill=0.2"]
    assert table["estimated"].tolist() == [8, 0, 8, 0] and table["true"][0] == 0.25
    assert result.notices == ["`true_values` omits ill->dead, which is thus not estimated."]


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"sojourn_shape": 0.01}, "from 0.1 to 100"),
        ({"sojourn_shape": {"sick": 2}}, "Unknown state"),
        ({"sojourn_distribution": "gamma"}, "needs a `sojourn_shape`"),
        ({"sojourn_shape": 2, "rate_trend": 2}, "cannot be combined"),
        ({"rate_changes": 2}, "must map times"),
        ({"rate_trend": {"ill->well": 2}}, "Unknown transition"),
        ({"frailty_variance": -1}, "frailty_variance"),
        ({"sojourn_shap": 2}, "Did you mean 'sojourn_shape'"),
        ({"true_values": {"rates": [1, 2, 3]}}, "3 values for the 2 elements"),
    ],
)
def test_invalid_departure_is_refused(factors, message):
    with pytest.raises(jm.InputError, match=message):
        jm.study(COHORT, **factors)
