"""Cost-effectiveness analysis against a loop over cycles, and against quadrature for a fit."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

import jaxmarkov as jm
from jaxmarkov.economics.result import CostEffectiveness

STATES = ["well", "ill", "dead"]
LIFE_TABLE = {50: 0.01, 62: 0.05, 63.5: 0.2, 90: 1.0}
MORTALITY = jm.Mortality(LIFE_TABLE, age=60, hazard_ratios={"ill": 2})
SETTINGS = {
    "horizon": 6,
    "initial": {"well": 0.8, "ill": 0.2},
    "utilities": [0.9, 0.5, 0],
    "costs": [100, 900, 0],
    "transition_costs": {"well->ill": 500, "ill->dead": 3000},
    "annual_discount": {"cost": 0.04, "qaly": 0.015},
}
MATRIX_SETTINGS = SETTINGS | {"states": STATES, "cycle_length": 0.5}
TRANSITION_COSTS = np.array([[0, 500, 0], [0, 0, 3000], [0, 0, 0]])


def draw_matrices(seed, count=7):
    rng = np.random.default_rng(seed)
    rows = [rng.dirichlet(weights, count) for weights in ([40, 8, 2], [5, 30, 10])]
    return np.stack([*rows, np.tile([0, 0, 1.0], (count, 1))], axis=1)


def get_death_probability(years):
    return 0.01 if years < 2 else 0.05 if years < 3.5 else 0.2


def trace_directly(matrix, costs, half_cycle, has_mortality):
    occupancy = np.array([0.8, 0.2, 0])
    cost = qaly = 0
    for years in np.arange(12) / 2:
        survival = (1 - has_mortality * get_death_probability(years)) ** (0.5 * np.array([1, 2, 0]))
        step = survival[:, None] * matrix + np.outer(1 - survival, [0, 0, 1])
        following = occupancy @ step
        ends = [(years, occupancy), (years + 0.5, following)] if half_cycle else [(years, occupancy)]
        for time, values in ends:
            flow_cost = occupancy @ (step * TRANSITION_COSTS).sum(axis=1)
            cost += (0.5 * values @ costs + flow_cost) / 1.04**time / len(ends)
            qaly += 0.5 * values @ SETTINGS["utilities"] / 1.015**time / len(ends)
        occupancy = following
    return cost, qaly


@pytest.mark.parametrize(("half_cycle", "has_mortality"), [(True, True), (False, True), (True, False)])
def test_draws_of_matrices_match_loop_over_cycles(half_cycle, has_mortality):
    matrices = draw_matrices(0)
    drug_costs = np.linspace(300, 400, 7)
    strategies = {
        "usual": jm.Strategy(matrices[0]),
        "drug": jm.Strategy(matrices, costs={"well": drug_costs, "ill": 900}, initial_cost=50),
    }
    result = jm.analyze_cost_effectiveness(
        strategies, **MATRIX_SETTINGS, half_cycle=half_cycle, mortality=MORTALITY if has_mortality else None
    )
    usual = trace_directly(matrices[0], [100, 900, 0], half_cycle, has_mortality)
    for draw, matrix in enumerate(matrices):
        drug = trace_directly(matrix, [drug_costs[draw], 900, 0], half_cycle, has_mortality)
        assert_allclose(result.costs.loc[draw], [usual[0], drug[0] + 50], rtol=1e-12)
        assert_allclose(result.qalys.loc[draw], [usual[1], drug[1]], rtol=1e-12)
    assert max(map(len, repr(result).splitlines())) <= 80
    assert json.loads(json.dumps(result.to_dict()))["draw_count"] == 7


def test_life_table_file_equals_mapping(tmp_path):
    pd.Series(LIFE_TABLE, name="qx").rename_axis("age").to_csv(tmp_path / "table.csv")
    strategies = {name: jm.Strategy(draw_matrices(seed)) for seed, name in enumerate("ab")}
    actual, expected = (
        jm.analyze_cost_effectiveness(strategies, **MATRIX_SETTINGS, mortality=jm.Mortality(table, age=87))
        for table in (tmp_path / "table.csv", LIFE_TABLE)
    )
    assert_allclose(actual.qalys, expected.qalys)
    assert actual.qalys.max(axis=None) < 0.9 * 3.5  # nobody survives the cycle after age 90


def build_result(costs, qalys):
    columns = pd.Index(list("abcde")[: np.shape(costs)[1]], name="strategy")
    return CostEffectiveness(pd.DataFrame(costs, columns=columns), pd.DataFrame(qalys, columns=columns), 1)


def test_icers_skip_dominated_and_extendedly_dominated_strategies():
    table = build_result([[0, 300, 400, 500, 1000]], [[1, 2, 1.5, 5, 6]]).table
    assert list(table.status) == ["efficient", "extendedly dominated", "dominated", "efficient", "efficient"]
    assert_allclose(table.icer, [np.nan, np.nan, np.nan, 125, 500])
    cheaper = build_result([[100, 50]], [[1, 2]]).table
    assert cheaper.status.to_dict() == {"b": "efficient", "a": "dominated"}
    assert cheaper.icer.isna().all()


def test_net_benefit_and_acceptability_match_hand_calculation():
    result = build_result([[0, 10], [0, 20], [5, 35], [0, 40]], [[1, 2], [1, 2], [1, 2], [1, 0]])
    assert result.compute_net_benefit(20).estimate["b"] == pytest.approx((10 + 0 - 10 - 60) / 4)
    assert result.compute_net_benefit(20, "b", level=0.5).upper["a"] == np.quantile([-10, 0, 10, 60], 0.75)
    assert_allclose(result.compute_increments().estimate.loc["b"], [25, 0.5])
    assert_allclose(result.compute_acceptability([0, 20, 100])["b"], [0, 1.5 / 4, 3 / 4])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"horizon": 6.2}, "whole number of cycles"),
        ({"cycle_length": None}, "needs `initial`, and `cycle_length`"),
        ({"utilities": None}, "has no `utilities`"),
        ({"costs": {"ill": np.ones(3)}}, "different numbers of draws: 3"),
        ({"transition_costs": {"well->cured": 1}}, "cured"),
        ({"annual_discount": 3.5}, "write 0.035"),
        ({"mortality": jm.Mortality({70: 0.1}, age=60)}, "starts at age 70"),
        ({"mortality": jm.Mortality({50: 12}, age=60)}, "from 0 to 1"),
    ],
)
def test_invalid_settings_raise_input_error(changes, message):
    strategies = {name: jm.Strategy(draw_matrices(seed)) for seed, name in enumerate("ab")}
    with pytest.raises(jm.InputError, match=message):
        jm.analyze_cost_effectiveness(strategies, **MATRIX_SETTINGS | changes)


@pytest.fixture(scope="module")
def fit():
    rng = np.random.default_rng(0)
    rows = []
    for subject in range(200):
        covariates = subject % 2, subject % 3 == 0
        onset, direct = rng.exponential([30 + 20 * covariates[0], 100])
        rows.append((subject, 0, "well", *covariates))
        if onset < direct:
            rows.append((subject, onset, "ill", *covariates))
        rows.append((subject, direct if direct < onset else onset + rng.exponential(25), "dead", *covariates))
    table = pd.DataFrame(rows, columns=["subject", "months", "state", "drug", "old"]).astype({"old": int})
    return jm.fit(table, time="months", states=STATES, observation="exact", covariates="drug + old")


def integrate_directly(parameters, drug, old):
    generator = np.zeros((3, 3))
    for origin, target in ((0, 1), (0, 2), (1, 2)):
        name = f"{STATES[origin]}->{STATES[target]}"
        log_rate = parameters[name] + drug * parameters[f"{name}:drug"] + old * parameters[f"{name}:old"]
        generator[origin, target] = 12 * np.exp(log_rate)

    def differentiate(years, values, hazard):
        rates = generator + hazard * np.outer([1, 2, 0], [0, 0, 1])
        cost = values[:3] @ (SETTINGS["costs"] + (rates * TRANSITION_COSTS).sum(axis=1)) / 1.04**years
        qaly = values[:3] @ SETTINGS["utilities"] / 1.015**years
        return [*values[:3] @ (rates - np.diag(rates.sum(axis=1))), cost, qaly]

    values = [0.8, 0.2, 0, 0, 0]
    for span in ((0, 2), (2, 3.5), (3.5, 6)):
        hazard = -np.log(1 - get_death_probability(span[0]))
        values = solve_ivp(differentiate, span, values, args=(hazard,), rtol=1e-10, atol=1e-12).y[:, -1]
    return values[3:]


def analyze_arms(model, **settings):
    arms = {f"arm {x}": jm.Strategy(model, at="population", assign={"drug": x}) for x in (0, 1)}
    return jm.analyze_cost_effectiveness(arms, **SETTINGS | settings)


@pytest.mark.slow
def test_bootstrap_of_fit_matches_differential_equations(fit):
    bootstrap = fit.bootstrap(4)
    result = analyze_arms(bootstrap, mortality=MORTALITY)
    for draw, parameters in bootstrap.estimates.iterrows():
        for drug in (0, 1):
            expected = np.dot(
                [133 / 200, 67 / 200], [integrate_directly(parameters, drug, old) for old in (0, 1)]
            )
            assert_allclose(
                [result.costs.iloc[draw, drug], result.qalys.iloc[draw, drug]], expected, rtol=1e-7
            )


@pytest.mark.slow
def test_arms_of_fit_share_draws_as_a_contrast_does(fit):
    increments = analyze_arms(fit, draws=300, seed=0).compute_increments()
    options = {
        "initial": SETTINGS["initial"],
        "annual_discount": 0.015,
        "interval": "simulation",
        "draws": 300,
    }
    control, treated = (
        fit.length_of_stay(72, "population", assign={"drug": x}, rewards=[0.9 / 12, 0.5 / 12, 0], **options)
        for x in (0, 1)
    )
    assert increments.se.loc["arm 1", "qaly"] == pytest.approx((treated - control).se)
