"""Predictions under `hazards` and `frailty`, against SciPy's integrators and a NumPy simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, linalg, stats

import jaxmarkov as jm
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.loading import bind_data
from jaxmarkov.continuous.result import Fit

PAIRS = np.array([[0, 1], [0, 2], [1, 0], [1, 2]])
RATES = np.array([0.3, 0.05, 0.5, 0.2])
NAMES = ["1->2", "1->3", "2->1", "2->3"]
HAZARDS = {"1->2": "weibull", "1->3": "gompertz", "2->1": "weibull"}
SHAPES = {"log_shape 1->2": np.log(0.6), "slope 1->3": 0.1, "log_shape 2->1": np.log(1.6)}
FRAILTY = {"frailty": "subject", "frailty_transitions": ["1->2", "2->3"]}
FRAIL_RATES = np.array([1, 0, 0, 1])
SD = 0.8


def build_fit(values, subject_count=2, **keywords):
    """Return a fit whose estimates are `RATES` and `values`, independent with standard error 0.1."""
    table = {"subject": np.repeat(range(subject_count), 2), "time": [0.0, 4.0] * subject_count, "state": "1"}
    table["centre"] = table["subject"] % 50
    options = {"transitions": NAMES, "states": "1,2,3", "observation": "exact", "time_unit": "years"}
    bound = bind_data(pd.DataFrame(table), jm.fit.__kwdefaults__ | options | keywords, {})
    index = bound.parameter_index
    values = dict(zip(NAMES, np.log(RATES), strict=True)) | values
    directions = np.eye(len(index.fixed_values))[index.coefficient_indices]
    solution = Solution(
        coefficients=[values.get(name, 0.0) for name in index.names] @ directions,
        covariance_factor=0.1 * directions.T,
        null_directions=np.zeros((len(index.fixed_values), 0)),
        boundary=(),
        unidentified=(),
        loglik=0.0,
        status="ok",
        steps=0,
    )
    return Fit(bound=bound, solution=solution, notices=())


def build_generator(rates):
    generator = np.zeros((3, 3))
    generator[*PAIRS.T] = rates
    return generator - np.diag(generator.sum(axis=1))


def compute_rates(clock):
    return RATES * [0.6 * clock**-0.4, np.exp(0.1 * clock), 1.6 * clock**0.6, 1]


def solve_forward(start, end, discount=0.0, death_rate=0.0):
    """Return P, the discounted durations and the discounted entries, integrating in the fifth root of u."""

    def compute_derivative(root, values):
        generator = build_generator(compute_rates(max(root**5, 1e-200)) + death_rate * (PAIRS[:, 1] == 2))
        probabilities = values[:9].reshape(3, 3)
        durations = probabilities * np.exp(-discount * (root**5 - start))
        return 5 * root**4 * np.ravel([probabilities @ generator, durations, durations @ generator.clip(0)])

    initial = np.append(np.eye(3), np.zeros(18))
    solution = integrate.solve_ivp(
        compute_derivative, (start**0.2, end**0.2), initial, "LSODA", rtol=1e-11, atol=1e-13
    )
    return solution.y[:, -1].reshape(3, 3, 3)


def simulate_reset(horizon, break_time=np.inf, count=1_000_000):
    """Return the final states and the time alive from state 1. The rate 2->3 triples at `break_time`."""
    rng = np.random.default_rng(0)
    state = np.zeros(count, int)
    time = np.zeros(count)
    while len(active := np.flatnonzero((state < 2) & (time < horizon))):
        scaled = rng.exponential(size=(4, len(active))) / RATES[:, None]
        early = np.minimum(scaled[3], (break_time - time[active]).clip(0))
        waits = np.array(
            [
                scaled[0] ** (1 / 0.6),
                np.log1p(0.1 * scaled[1]) / 0.1,
                scaled[2] ** (1 / 1.6),
                early + (scaled[3] - early) / 3,
            ]
        )
        waits[PAIRS[:, :1] != state[active]] = np.inf
        time[active] += waits.min(axis=0)
        state[active] = np.where(time[active] < horizon, PAIRS[waits.argmin(axis=0), 1], state[active])
    return state, np.minimum(time, horizon)


def average_over_frailty(function, sd=SD):
    """Return the mean over b of `function` of the generator."""
    return integrate.quad_vec(
        lambda z: stats.norm.pdf(z) * function(build_generator(RATES * np.exp(sd * z * FRAIL_RATES))), -10, 10
    )[0]


@pytest.fixture(scope="module")
def forward():
    return build_fit(SHAPES, hazards=HAZARDS)


@pytest.fixture(scope="module")
def reset():
    return build_fit(SHAPES, hazards=HAZARDS, clock="reset")


@pytest.fixture(scope="module")
def frail():
    return build_fit({"log_sd frailty": np.log(SD)}, **FRAILTY)


@pytest.mark.parametrize("start", [0, 3])
def test_forward_predictions_solve_kolmogorov_equation(forward, start):
    options = {"start": start, "interval": "delta"}
    probabilities, durations, entries = solve_forward(start, start + 5, discount=0.03)
    np.testing.assert_allclose(forward.transition_matrix(5, **options).estimate, probabilities, atol=1e-7)
    np.testing.assert_allclose(
        forward.length_of_stay(5, discount=0.03, **options).estimate, durations, atol=1e-6
    )
    np.testing.assert_allclose(forward.visits(5, discount=0.03, **options).estimate, entries, atol=1e-6)
    expectancy = solve_forward(start, 90)[1, :2, :2].sum(axis=1)
    np.testing.assert_allclose(forward.first_passage("3", **options).estimate[:2], expectancy, rtol=1e-6)
    assert forward.passage_probability(5, **options).estimate["3"].to_numpy() == pytest.approx(
        probabilities[:, 2], abs=1e-7
    )


@pytest.mark.slow
def test_standard_error_matches_finite_differences(forward):
    def predict(fit):
        return fit.length_of_stay(interval="delta", initial="1")

    solution = forward.solution
    shifted = [
        solution._replace(coefficients=solution.coefficients + 1e-4 * column)
        for column in solution.covariance_factor.T
    ]
    values = np.array([predict(Fit(forward.bound, point, ())).estimate.iloc[0] for point in shifted])
    result = predict(forward)
    assert result.se.iloc[0] == pytest.approx(
        np.linalg.norm(values - result.estimate.iloc[0]) / 1e-4, rel=2e-3
    )


@pytest.mark.slow
def test_average_over_starts_equals_mean_of_predictions(forward):
    at = pd.DataFrame({"time": np.linspace(1, 20, 100)})
    options = {"initial": {"1": 0.7, "2": 0.3}, "interval": "delta"}
    expected = forward.survival(5, at, **options).estimate.mean()
    assert forward.survival(5, at, average=True, **options).estimate == pytest.approx(expected, abs=1e-6)


def test_intensity_is_at_requested_time(forward):
    result = forward.intensity(t=2, start=1, interval="delta")
    np.testing.assert_allclose(result.estimate, build_generator(compute_rates(3.0)))
    relative_se = 0.1 * np.hypot(1, 1 + 0.6 * np.log(3))
    assert result.se.loc["1", "2"] == pytest.approx(compute_rates(3.0)[0] * relative_se)
    assert "after 4 years" in forward.intensity(interval="delta").title
    with pytest.raises(jm.InputError, match="positive `t`"):
        forward.intensity(t=0)
    with pytest.raises(jm.InputError, match="`start` of 0 or more"):
        forward.survival(1, start=-1)
    with pytest.raises(jm.InputError, match="depend on the clock"):
        forward.log_intensities()


def test_reset_sojourn_and_next_state_match_quadrature(reset):
    def compute_survival(clock):
        return np.exp(-0.3 * clock**0.6 - 0.5 * np.expm1(0.1 * clock))

    mean = integrate.quad(compute_survival, 0, 100)[0]
    probability = integrate.quad(lambda clock: compute_survival(clock) * compute_rates(clock)[1], 0, 100)[0]
    assert reset.sojourn(interval="delta").estimate["1"] == pytest.approx(mean, rel=1e-6)
    assert reset.next_state(interval="delta").estimate.loc["1", "3"] == pytest.approx(probability, abs=1e-6)


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize("break_time", [np.inf, 2.0])
def test_reset_predictions_match_simulation(reset, break_time):
    fit = reset
    if break_time < np.inf:
        fit = build_fit(
            SHAPES | {"2->3:period[2]": np.log(3)}, hazards=HAZARDS, clock="reset", breaks={"2->3": [2]}
        )
    # One tangent shortens the compilation and the solves.
    fit = Fit(fit.bound, fit.solution._replace(covariance_factor=fit.solution.covariance_factor[:, :1]), ())
    state, time = simulate_reset(5, break_time)
    occupancy = fit.occupancy(5, initial="1", interval="delta").estimate
    np.testing.assert_allclose(occupancy, np.bincount(state) / len(state), atol=2e-3)
    assert fit.first_passage("3", t=5, interval="delta").estimate["1"] == pytest.approx(time.mean(), abs=5e-3)
    expectancy = simulate_reset(np.inf, break_time)[1].mean()
    assert fit.first_passage("3", interval="delta").estimate["1"] == pytest.approx(expectancy, abs=0.025)


@pytest.mark.slow
@pytest.mark.optimized
def test_reset_clock_with_unit_shapes_is_markov():
    fit = build_fit({}, hazards=HAZARDS, clock="reset")
    times = [0.01, 1, 20]
    expected = np.vstack([linalg.expm(time * build_generator(RATES)) for time in times])
    np.testing.assert_allclose(fit.transition_matrix(times, interval="delta").estimate, expected, atol=1e-5)
    durations = np.linalg.inv(0.03 * np.eye(3) - build_generator(RATES))
    np.testing.assert_allclose(
        fit.length_of_stay(discount=0.03, interval="delta").estimate, durations, atol=1e-5
    )


@pytest.mark.parametrize("clock", ["forward", pytest.param("reset", marks=pytest.mark.slow)])
def test_negative_slopes_give_infinite_life_expectancy(clock):
    hazards = {"1->2": "gompertz", "1->3": "gompertz", "2->3": "gompertz"}
    fit = build_fit({"slope 1->2": -0.5, "slope 1->3": -0.5}, hazards=hazards, clock=clock)
    expectancy = fit.first_passage("3", interval="delta")
    assert np.isinf(expectancy.estimate[:2]).all()
    assert any("1->3 is negative" in notice for notice in expectancy.notices)
    leaving = fit.next_state(interval="delta").estimate.loc["1"].sum()
    assert leaving == pytest.approx(-np.expm1(-0.35 / 0.5), abs=1e-6)


def test_slope_that_may_be_negative_has_notice():
    hazards = {"1->2": "gompertz", "1->3": "gompertz", "2->3": "gompertz"}
    expectancy = build_fit({"slope 1->2": 0.01, "slope 1->3": 0.01}, hazards=hazards).first_passage(
        "3", interval="delta"
    )
    assert np.isfinite(expectancy.estimate).all()
    assert any("may be negative" in notice for notice in expectancy.notices)


@pytest.mark.parametrize("sd", [SD, 2.0])
@pytest.mark.slow
def test_frailty_predictions_are_marginal(sd):
    fit = build_fit({"log_sd frailty": np.log(sd)}, **FRAILTY)
    probabilities = fit.transition_matrix(3, interval="delta")
    np.testing.assert_allclose(
        probabilities.estimate, average_over_frailty(lambda q: linalg.expm(3 * q), sd), atol=1e-6
    )
    expected = average_over_frailty(lambda q: np.linalg.inv(-q[:2, :2]).sum(axis=1), sd)
    np.testing.assert_allclose(fit.first_passage("3", interval="delta").estimate[:2], expected, rtol=1e-5)


def test_frailty_keyword_conditions_and_sd_adds_uncertainty(frail):
    generator = build_generator(RATES * np.exp(0.5 * FRAIL_RATES))
    options = {"frailty": 0.5, "interval": "delta"}
    np.testing.assert_allclose(frail.transition_matrix(3, **options).estimate, linalg.expm(3 * generator))
    np.testing.assert_allclose(frail.intensity(**options).estimate, generator)
    np.testing.assert_allclose(frail.intensity(interval="delta").estimate, build_generator(RATES))
    # With a frailty on every rate, the mean sojourn is exp(sd² / 2) over the exit rate.
    sojourn = build_fit({"log_sd frailty": np.log(SD)}, frailty="subject").sojourn(interval="delta")
    assert sojourn.estimate["1"] == pytest.approx(np.exp(SD**2 / 2) / 0.35)
    assert sojourn.se["1"] == pytest.approx(
        sojourn.estimate["1"] * 0.1 * np.linalg.norm([6 / 7, 1 / 7, SD**2])
    )
    with pytest.raises(jm.InputError, match="no frailty"):
        build_fit({}).survival(1, frailty=0)


@pytest.mark.slow
@pytest.mark.optimized
def test_draws_and_contrasts_agree_with_delta_method():
    fit = build_fit(SHAPES | {"log_sd frailty": -1.0}, hazards=HAZARDS, **FRAILTY)
    differences = [
        fit.survival(1, **options) - fit.survival(1, start=2, **options)
        for options in ({"interval": "delta"}, {"interval": "simulation", "draws": 60})
    ]
    assert differences[1].estimate == pytest.approx(differences[0].estimate)
    assert differences[1].se == pytest.approx(differences[0].se, rel=0.3)


@pytest.mark.slow
@pytest.mark.optimized
def test_cost_effectiveness_follows_hazards_and_frailty(forward, frail):
    def compute_qalys(fit, **options):
        solution = fit.solution._replace(covariance_factor=1e-9 * fit.solution.covariance_factor)
        strategies = dict.fromkeys("ab", jm.Strategy(Fit(fit.bound, solution, ())))
        result = jm.analyze_cost_effectiveness(
            strategies,
            horizon=5,
            initial="1",
            utilities={"1": 1, "2": 0.5},
            transition_costs={"1->2": 1},
            annual_discount=np.expm1(0.03),
            draws=2,
            **options,
        )
        return result.qalys.iloc[0, 0], result.costs.iloc[0, 0]

    mortality = jm.Mortality({0: -np.expm1(-0.1)}, age=0, state="3")
    _, durations, entries = solve_forward(0, 5, discount=0.03, death_rate=0.1)
    expected = durations[0] @ [1, 0.5, 0], entries[0, 1]
    assert compute_qalys(forward, mortality=mortality) == pytest.approx(expected, rel=1e-6)
    shift = 0.03 * np.eye(3)
    durations = average_over_frailty(
        lambda q: np.linalg.solve(q - shift, linalg.expm(5 * (q - shift)) - np.eye(3))
    )
    assert compute_qalys(frail)[0] == pytest.approx(durations[0] @ [1, 0.5, 0], rel=1e-6)


@pytest.mark.parametrize("clock", ["forward", "reset"])
@pytest.mark.slow
def test_simulated_histories_follow_hazards(clock):
    fit = build_fit(SHAPES, 20_000, hazards=HAZARDS, clock=clock)
    counts = fit.simulate(1).groupby("subject")["state"].last().value_counts().sort_index()
    expected = solve_forward(0, 4)[0, 0] if clock == "forward" else np.bincount(simulate_reset(4)[0]) / 1e6
    assert stats.chisquare(counts, 20_000 * expected / expected.sum()).pvalue > 1e-3


@pytest.mark.slow
def test_simulated_clusters_share_frailty():
    fit = build_fit({"log_sd frailty": np.log(SD)}, 20_000, **FRAILTY)
    counts = fit.simulate(1).groupby("subject")["state"].last().value_counts().sort_index()
    assert (
        stats.chisquare(counts, 20_000 * average_over_frailty(lambda q: linalg.expm(4 * q))[0]).pvalue > 1e-3
    )
    table = build_fit({"log_sd frailty": np.log(SD)}, 20_000, frailty="centre").simulate(1)
    has_moved = (table["state"] != "1").groupby([table["centre"], table["subject"]]).any()
    log_hazards = np.log(-np.log1p(-has_moved.groupby("centre").mean().clip(upper=0.999)))
    assert log_hazards.std() == pytest.approx(SD, abs=0.25)
