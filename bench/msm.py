"""The same fit in R's msm: our options turned into its arguments."""

import re
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from bench.harness import run_r


def _format_r(value):
    """Write a number, vector, matrix or dict of them as R. Text is R already."""
    if isinstance(value, dict):
        return "list(" + ", ".join(f"`{name}` = {_format_r(item)}" for name, item in value.items()) + ")"
    if isinstance(value, str):
        return value
    vector = "c(" + ", ".join(f"{item:.17g}" for item in np.ravel(value)) + ")"
    return f"matrix({vector}, {len(value)}, byrow = TRUE)" if np.ndim(value) == 2 else vector


def _build_constraints(fit, options, transitions):
    """Return msm's arguments for `equal` and `fixed`, which number the parameters in its own order."""
    representative = {name: group[0] for group in options.get("equal", []) for name in group}
    fixed = options.get("fixed", {})
    arguments = {"constraint": {}, "covinits": {}}
    distinct = []
    for column in fit.coefficients.index:
        names = [
            transition if column == "Intercept" else f"{transition}:{column}" for transition in transitions
        ]
        groups, representatives = pd.factorize(np.array([representative.get(name, name) for name in names]))
        distinct += list(representatives)
        if column == "Intercept":
            arguments["qconstraint"] = groups + 1
        else:
            arguments["constraint"][column] = groups + 1
            arguments["covinits"][column] = [fixed.get(name, 0) for name in names]
    if fixed:
        arguments |= {"fixedpars": sorted(distinct.index(name) + 1 for name in fixed), "center": "FALSE"}
    return {name: value for name, value in arguments.items() if len(value)}


def _build_arguments(table, options, fit):
    """Return the rows and the arguments that ask msm for the model of `fit`."""
    labels = [*fit.states, *options.get("censored", {})]
    code = {label: index + 1 for index, label in enumerate(labels)}

    def get_indices(transition):
        return tuple(code[state] - 1 for state in transition.split("->"))

    def build_matrix(values):
        result = np.zeros((len(fit.states),) * 2)
        for transition, value in values.items():
            result[get_indices(transition)] = value
        return result

    rows = table.assign(
        subject=table[options["subject"]],
        time=table[options["time"]],
        state=table[options["state"]].astype(str).map(code),
    )
    transitions = sorted(options["transitions"], key=get_indices)
    formulas = options.get("covariates")
    fixed_rates = {
        transition: np.exp(value)
        for transition, value in options.get("fixed", {}).items()
        if ":" not in transition
    }
    arguments = {"qmatrix": build_matrix(dict.fromkeys(transitions, 1)), "held": build_matrix(fixed_rates)}
    if "exact_entry" in options:
        arguments["deathexact"] = [code[state] for state in options["exact_entry"]]
    if (kind := options.get("observation", "panel")) != "panel":
        kinds = rows.get(kind, pd.Series(kind, rows.index)).map({"panel": 1, "exact": 2, "entry": 3})
        rows = rows.assign(obstype=kinds)
        arguments["obstype"] = "quote(obstype)"
    if isinstance(formulas, dict):
        names = {
            transition: "-".join(str(state + 1) for state in get_indices(transition))
            for transition in formulas
        }
        arguments["covariates"] = {
            names[transition]: f"~ {formula}" for transition, formula in formulas.items()
        }
    elif formulas:
        arguments["covariates"] = f"~ {formulas}"
    if "equal" in options or "fixed" in options:
        arguments |= _build_constraints(fit, options, transitions)
    if "breaks" in options:
        arguments["pci"] = options["breaks"]
    if "censored" in options:
        sets = [_format_r([code[state] for state in states]) for states in options["censored"].values()]
        arguments["censor"] = [code[label] for label in options["censored"]]
        arguments["censor.states"] = f"list({', '.join(sets)})"
    for keyword, msm_keyword in ("weights", "subj.weights"), ("known", "obstrue"):
        if keyword in options:
            arguments[msm_keyword] = f"quote({options[keyword]})"
    if "misclassification" in options:
        arguments["ematrix"] = build_matrix(dict.fromkeys(options["misclassification"], 0.1))
        if options["initial"] == "estimate":
            is_transient = ~np.isin(fit.states, fit.absorbing_states)
            arguments |= {"initprobs": is_transient / is_transient.sum(), "est.initprobs": "TRUE"}
        else:
            arguments["initprobs"] = [options["initial"].get(state, 0) for state in fit.states]
    used = re.findall(r"\w+", " ".join(formulas.values()) if isinstance(formulas, dict) else formulas or "")
    return rows.dropna(subset=used), arguments


def write_inputs(directory, table, options, fit, **extra_arguments):
    """Write the files that `msm.R` reads from a directory."""
    rows, arguments = _build_arguments(table, options, fit)
    rows.to_csv(Path(directory, "rows.csv"), index=False)
    Path(directory, "arguments.R").write_text(f"arguments <- {_format_r(arguments | extra_arguments)}\n")


def run(table, options, fit, refits=0, timeout=None, **extra_arguments):
    """Return msm's `seconds`, `loglik` (None on an error) and `refit_seconds`, or None without msm."""
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(directory, table, options, fit, **extra_arguments)
        return run_r("msm", "msm.R", directory, refits, timeout=timeout)
