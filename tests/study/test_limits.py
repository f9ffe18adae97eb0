"""Oversized studies are refused before their arrays are allocated."""

import itertools

import numpy as np
import pytest

import jaxmarkov as jm
from jaxmarkov.study import Cohort
from jaxmarkov.study.api import regenerate_replicate

LARGE_CHAIN = jm.Chain(np.full((100, 100), 0.01))
LARGE_PROCESS = jm.Process(1 - np.eye(100))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"replicates": 10**12}, "replicates"),
        ({"subjects": 10**12}, "subjects"),
        ({"subjects": range(1, 10**12)}, "more levels"),
        ({"subjects": itertools.count(1)}, "more levels"),
        ({"subjects": range(1, 90_000), "visits": [2, 3]}, "179,998 cells"),
        ({"subjects": 10**8, "missed": 0.1}, "rows"),
        ({"replicates": 10**9, "per_replicate": True}, "in memory"),
        ({"replicates": 10**9, "block_size": 2**24}, "in one block"),
        ({"visits": 10**5, "missed": 0.999, "interval": 1000, "jitter": 0.5}, "counts by gap"),
        ({"estimators": dict.fromkeys(range(500), "davis")}, "500 estimators"),
        ({"truth": LARGE_CHAIN, "subjects": range(1, 3000), "estimators": "davis"}, "result rows"),
        ({"truth": LARGE_CHAIN}, "standard_errors"),
        ({"truth": LARGE_PROCESS}, "9,900 coefficients"),
        ({"truth": Cohort(LARGE_PROCESS, {"x": 1}, {"x": range(10**9)})}, "values of 'x'"),
        ({"truth": Cohort(LARGE_PROCESS, {"x": 1}, {"x": range(10**4)})}, "patterns of covariates"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_study_rejects_oversized_settings(chain, settings, message):
    with pytest.raises(jm.InputError, match=message):
        jm.study(**{"truth": chain} | settings)


@pytest.mark.parametrize("settings", [{"subjects": 10**9}, {"visits": 10**5}], ids=str)
def test_simulate_rejects_oversized_settings(settings):
    with pytest.raises(jm.InputError, match="Lower `subjects` or `visits`"):
        regenerate_replicate({"truth": LARGE_CHAIN} | settings, None, 0)
