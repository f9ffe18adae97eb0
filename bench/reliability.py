"""Default fits of random models against fits started at the truth, and the coverage of their intervals.

Run as `python -m bench.reliability [MODELS] [SEED] [FAMILY ...]`, where a family is "phases", "stayers" or
that of an outcome, such as "normal". Without one, the states are observed.
"""

import collections
import functools
import sys

import numpy as np

import jaxmarkov as jm
from bench import hidden_panels, panels
from jaxmarkov.runtime.parallel import map_parallel


def draw_model(rng):
    """Return a panel, its model and the truth. Few sizes of model occur, since each is compiled."""
    state_count = int(rng.integers(2, 11))
    kind = rng.choice(3, p=[0.5, 0.35, 0.15])
    rates = panels.draw_rates(rng, state_count, 1 if state_count == 2 else 2 * state_count - 1)
    effects = {name: rng.normal(0, 0.4, rates.shape) for name in "xz"[:kind]}
    transitions = panels.list_transitions(rates)
    formulas = dict.fromkeys(transitions if kind else [], "x")
    if kind == 2:  # the continuous covariate acts on the first transition only
        effects["z"] *= np.arange(rates.size).reshape(rates.shape) == 1
        formulas[transitions[0]] = "x + z"
    table, truth = panels.simulate(rng, rates, 60 * state_count, 5, effects)
    truth = {name: value for name, value in truth.items() if value or not name.endswith(":z")}
    return table, {"transitions": transitions, "covariates": formulas}, truth


def classify_fit(seed):
    table, options, truth = draw_model(np.random.default_rng(seed))
    default = jm.fit(table, **options)
    from_truth = jm.fit(table, **options, start_values=truth)
    if default.loglik >= from_truth.loglik - 1e-6:
        return "as high" if default.converged else "as high, not converged"
    if not default.converged:
        return "lower, and says that it did not converge"
    # Another optimiser, started a little way off, must not get any higher from a true maximum.
    perturbed = default.parameters["estimate"] + np.random.default_rng(seed).normal(0, 0.01, len(truth))
    refit = jm.fit(table, **options, start_values=perturbed, optimizer="lbfgs")
    print(f"  model {seed}: {from_truth.loglik - default.loglik:.2g} lower", flush=True)
    return "lower, at a local maximum" if refit.loglik < default.loglik + 1e-6 else "lower, NOT AT A MAXIMUM"


def measure_coverage(seed):
    """Return the proportion of one large sample's 95% intervals that hold the truth."""
    rng = np.random.default_rng(seed)
    rates = panels.draw_rates(rng, 4, 7)
    table, truth = panels.simulate(rng, rates, 100_000, 5, {"x": rng.normal(0, 0.3, rates.shape)}, grid=0.1)
    parameters = jm.fit(table, transitions=panels.list_transitions(rates), covariates="x").parameters.loc[
        list(truth)
    ]
    return (
        (parameters["lower"] < list(truth.values())) & (list(truth.values()) < parameters["upper"])
    ).mean()


def assess_hidden_fit(family, seed, subject_count=200):
    """Return whether a default fit is as high as one from the truth, whether it converged, and coverage."""
    simulators = {"phases": hidden_panels.simulate_phases, "stayers": hidden_panels.simulate_stayers}
    simulate = simulators.get(family, functools.partial(hidden_panels.simulate_outcomes, family=family))
    table, options, truth, true_matrix = simulate(np.random.default_rng(seed), subject_count)
    default = jm.fit(table, **options)
    is_as_high = default.loglik >= jm.fit(table, **options, start_values=truth).loglik - 1e-4
    matrix = default.transition_matrix(hidden_panels.HORIZON, interval="delta")
    is_covered = ((matrix.lower <= true_matrix) & (true_matrix <= matrix.upper)).to_numpy()
    return is_as_high, default.converged, is_covered[(true_matrix > 1e-9) & (true_matrix < 1 - 1e-9)].mean()


def report_hidden_family(family, model_count, seed):
    seeds = ([seed, model] for model in range(model_count))
    is_as_high, converged, coverage = np.transpose(
        list(map_parallel(functools.partial(assess_hidden_fit, family), seeds))
    )
    print(
        f"{family}: of {model_count} default fits, {is_as_high.sum():.0f} as high and {converged.sum():.0f} "
        f"converged. 95% delta intervals of P({hidden_panels.HORIZON:g}) cover {coverage.mean():.3f} "
        f"± {coverage.std(ddof=1) / model_count**0.5:.3f}",
        flush=True,
    )


def main(model_count=2000, seed=1, *families):
    for family in families:
        report_hidden_family(family, model_count, seed)
    if families:
        return
    counts = collections.Counter(map_parallel(classify_fit, ([seed, model] for model in range(model_count))))
    for name, count in counts.most_common():
        print(f"{count:5} of {model_count} default fits: {name}")
    proportions = np.array(
        list(map_parallel(measure_coverage, ([seed, model, 1] for model in range(model_count // 4))))
    )
    mcse = proportions.std(ddof=1) / len(proportions) ** 0.5
    print(f"Coverage of 95% intervals: {proportions.mean():.4f} ± {mcse:.4f}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), *sys.argv[3:])
