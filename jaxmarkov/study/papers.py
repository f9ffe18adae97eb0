"""The studies of two papers, and their published figures beside ours.

S. Davis, Using Markov chain to describe the progression of chronic disease, MS report, Kansas State
University, 2014 (Tables 4-1 and 4-3). R. Ocaña-Riola, Two methods to estimate homogenous Markov
processes, Journal of Modern Applied Statistical Methods 1(1), 2002 (Table 1).
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import pandas as pd

from jaxmarkov.data import format_number
from jaxmarkov.study.specs import Estimator

if TYPE_CHECKING:
    from jaxmarkov.study.result import StudyResult

Tables = list[tuple[str, pd.DataFrame]]

DAVIS_MATRICES = {
    "P1": [[0.5, 0.5, 0, 0], [0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [0, 0, 0.5, 0.5]],
    "P2": [
        [0, 0, 0.5, 0, 0.5],
        [0, 0, 1, 0, 0],
        [0.25, 0.25, 0, 0.25, 0.25],
        [0, 0, 0.5, 0, 0.5],
        [0, 0, 0, 0, 1],
    ],
}
# The mean and sd of the total deviation, and the unestimable proportion of 1,000 replicates.
DAVIS_PUBLISHED = pd.DataFrame(
    [
        ("P1", 50, 1, 0.454, 0.174, 0.0),
        ("P1", 50, 3, 1.701, 0.368, 0.007),
        ("P1", 50, 5, 2.9, 0.927, 0.252),
        ("P1", 200, 1, 0.228, 0.084, 0.0),
        ("P1", 200, 3, 1.191, 0.29, 0.0),
        ("P1", 200, 5, 2.015, 0.335, 0.011),
        ("P2", 50, 1, 0.587, 0.228, 0.025),
        ("P2", 50, 3, 1.685, 0.681, 0.016),
        ("P2", 50, 5, 2.9, 1.27, 0.196),
        ("P2", 200, 1, 0.296, 0.11, 0.037),
        ("P2", 200, 3, 0.81, 0.29, 0.033),
        ("P2", 200, 5, 1.43, 0.58, 0.026),
    ],
    columns=["truth", "subjects", "interval", "total_deviation", "total_deviation_sd", "failed"],
)
# Rates per year with their printed standard errors. State 1 has symptoms, 2 has none, and 3 is death.
OCANA_RIOLA_PUBLISHED = pd.DataFrame(
    {
        "estimator": ["partition"] * 4 + ["approximate"] * 4,
        "element": ["1->2", "1->3", "2->1", "2->3"] * 2,
        "estimate": [1.1653, 0.2929, 0.1235, 0.015, 1.0738, 0.2729, 0.1175, 0.0153],
        "se": [0.0049, 0.0024, 0.0008, 0.0003, 0.0044, 0.0023, 0.0008, 0.0003],
    }
)
PUBLISHED = {"davis": DAVIS_PUBLISHED, "ocana-riola": OCANA_RIOLA_PUBLISHED}


def settings(name: str) -> dict[str, Any]:
    """Return the keywords of `jaxmarkov.study` for "davis" or "ocana-riola"."""
    if name == "davis":
        return {
            "truth": DAVIS_MATRICES,
            "subjects": [50, 200],
            "visits": 5,
            "interval": [1, 3, 5],
            "estimators": ["davis", "root", "projected", Estimator("mle", standard_errors=False)],
        }
    q12, q13, q21, q23 = OCANA_RIOLA_PUBLISHED["estimate"][:4]
    return {
        "truth": {"Table 1": [[-q12 - q13, q12, q13], [q21, -q21 - q23, q23], [0, 0, 0]]},
        "subjects": 241,
        "initial": "1",
        # Follow-up ends between 4 and 6 years after entry.
        "visits": 2,
        "interval": 5,
        "jitter": 0.2,
        "observation": "exact",
        "estimators": {"exact": "mle", "partition": "partition", "approximate": "approximate"},
    }


def _format_fixed(values: Iterable[float], digits: int = 3) -> list[str]:
    return [f"{value:.{digits}f}" if value == value else "-" for value in values]


def _tabulate_elements(result: "StudyResult", estimator: str) -> Tables:
    tables = []
    estimator_rows = result.performance[result.performance["estimator"] == estimator]
    for name, rows in estimator_rows.groupby("truth", sort=False):
        states = list(result.plan.cells[rows["cell"].iloc[0]].truth.states)
        cells = [
            f"{-bias:z.3f} ({sd:.3f})" for bias, sd in zip(rows["bias"], rows["empirical_se"], strict=True)
        ]
        starts = rows.iloc[:: len(states)]
        table = pd.DataFrame(
            {"N": starts["subjects"], "k": starts["interval"], "from": states * (len(starts) // len(states))}
        )
        table = table.assign(
            **{
                f"to {state}": [cell.replace("0.", ".") for cell in cells[i :: len(states)]]
                for i, state in enumerate(states)
            }
        )
        tables.append(
            (
                f"{name} less the estimate by {estimator!r}, element by element: mean (sd).",
                table.reset_index(drop=True),
            )
        )
    return tables


def _tabulate_davis(result: "StudyResult") -> Tables:
    names = result.plan.names
    paper = DAVIS_PUBLISHED
    cells = paper[["truth", "subjects", "interval"]].set_axis(["P", "N", "k"], axis=1)
    rows = {name: result.summary[result.summary["estimator"] == name] for name in names}
    deviation = cells.copy()
    for name, estimator_rows in {"paper": paper, **rows}.items():
        means = _format_fixed(estimator_rows["total_deviation"])
        sds = _format_fixed(estimator_rows["total_deviation_sd"], 2)
        deviation[name] = [f"{mean} ({sd})" for mean, sd in zip(means, sds, strict=True)]
    failed = cells.assign(
        **{
            name: _format_fixed(100 * estimator_rows["failed"], 2)
            for name, estimator_rows in {"paper": paper, **rows}.items()
        }
    )
    tables = [
        *_tabulate_elements(result, names[0]),
        ("Total deviation, the sum of |P - estimate|, over estimable replicates: mean (sd).", deviation),
        (
            "Unestimable replicates, in percent. Most of the paper's for P2 come from rounding in its "
            "eigenvectors, which the rule here does not depend on.",
            failed,
        ),
    ]
    if "davis" in rows:
        failures = result.failures[result.failures["estimator"] == "davis"]
        causes = cells.copy()
        for cause in ("complex", "defective"):
            proportions = failures[failures["cause"] == cause].set_index("cell")["share"]
            causes[cause] = _format_fixed(100 * proportions.reindex(cells.index, fill_value=0.0), 2)
        causes["negative entries"] = _format_fixed(100 * rows["davis"]["not_stochastic"], 2)
        tables.append(
            (
                "Davis's estimator: percent unestimable by cause, "
                "and percent of the rest that are not valid matrices.",
                causes,
            )
        )
    return tables


def _tabulate_ocana_riola(result: "StudyResult") -> Tables:
    table = result.performance.merge(OCANA_RIOLA_PUBLISHED, how="left", on=["estimator", "element"])
    first = table[table["estimator"] == result.plan.names[0]].set_index("element")["mean"]
    displayed = pd.DataFrame(
        {
            "estimator": table["estimator"],
            "rate": table["element"],
            "paper": [format_number(value, 5) for value in table["estimate"]],
            "mean": _format_fixed(table["mean"], 4),
            "ratio": _format_fixed(table["mean"] / table["element"].map(first)),
            "paper's SE": _format_fixed(table["se"], 4),
            "sd": _format_fixed(table["empirical_se"], 4),
            "model SE": _format_fixed(table["model_se"], 4),
            "coverage": _format_fixed(table["coverage"]),
        }
    )
    caption = (
        "Rates per year in cohorts simulated from the paper's partition estimates. The ratio is to "
        f"the mean of {result.plan.names[0]!r}. The paper's standard errors are about 15 times too small."
    )
    return [
        (caption, displayed),
        (
            "Failures and total deviation.",
            result.format_measures(result.summary, ["estimator"], ["failed", "total_deviation"]),
        ),
    ]


def compare_with_published(name: str, result: "StudyResult") -> Tables:
    """Return captioned tables that put a built-in study's results beside its paper's."""
    return _tabulate_davis(result) if name == "davis" else _tabulate_ocana_riola(result)
