"""Factors, files and refusals."""

import numpy as np
import pytest

import jaxmarkov as jm
from jaxmarkov.study import Cohort, Estimator, design
from jaxmarkov.study.config import read_study

MATRIX = "matrix = [[0.9, 0.1], [0.2, 0.8]]"


def test_lists_are_factors_but_a_distribution_or_matrix_is_one_level(process):
    matrix = [[0.9, 0.1, 0], [0, 1, 0], [0, 0, 1]]
    (cell,) = design.build_cells(process, {"initial": [0.5, 0.5, 0], "misclassification": np.array(matrix)})
    assert cell.initial.tolist() == [0.5, 0.5, 0] and cell.misclassification.tolist() == matrix
    factors = {
        "subjects": range(10, 30, 10),
        "initial": {"a": "ill", "b": {"well": 1}},
        "misclassification": [0, 0.2],
    }
    cells = design.build_cells([process, process], factors)
    assert len(cells) == len({cell.stream.tobytes() for cell in cells}) == 16
    assert cells[3].labels == {
        "truth": "truth 1",
        "subjects": 10,
        "visits": 5,
        "interval": 1,
        "initial": "b",
        "misclassification": 0.2,
    }
    assert cells[3].misclassification.tolist() == [[0.8, 0.2, 0], [0.2, 0.8, 0], [0, 0, 1]]
    assert cells[0].initial.tolist() == [0, 1, 0] and cells[0].is_regular and not cells[3].is_regular


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"subjects": 0}, "`subjects` must be a whole number"),
        ({"subjects": [50, 50]}, "lists 50 twice"),
        ({"visits": []}, "`visits` is empty"),
        ({"interval": "yearly"}, "positive time"),
        ({"dropout": 10}, r"0\.1 for 10%"),
        ({"initial": "wel"}, "Did you mean 'well'"),
        ({"initial": [0.5, 0.4, 0]}, "sum to 1"),
        ({"misclassification": [[1, 0], [0, 1]]}, "needs 3 x 3"),
        ({"observation": "exact", "missed": 0.1}, "leave out `missed`"),
        ({"subjects": 10**8, "jitter": 0.1}, "the limit is"),
        ({"interval": 1e6, "jitter": 0.1}, "unit of time"),
        ({"estimators": "daviss"}, "Did you mean 'davis'"),
        ({"estimators": ["mle", "mle"]}, "Two estimators"),
        ({"estimators": "davis", "jitter": 0.1}, "equally spaced"),
        ({"estimators": "davis", "estimands": "rates"}, "gives no rates"),
        ({"estimators": "partition"}, "observation = 'exact'"),
        ({"estimators": Estimator("da", transitions="well->ill")}, "no analysis model"),
        ({"estimators": Estimator("mle", transitions="well->gone")}, "Unknown state 'gone'"),
        ({"estimators": lambda counts, k: counts[0]}, r"shape \(3, 3\)"),
        ({"estimators": lambda counts, k: np.linalg.inv(counts)}, "pure JAX function"),
        ({"estimands": "hazard_ratios"}, "no covariates"),
        ({"level": 95}, "`level`"),
        ({"replicates": 2.5}, "`replicates`"),
    ],
)
def test_bad_settings_are_refused_with_the_cause(process, settings, message):
    with pytest.raises(jm.InputError, match=message):
        jm.study(process, **settings)


def test_bad_truths_are_refused(chain, process):
    for truth, message in [
        (Cohort(chain, {"x": 2}), "intensity matrix"),
        (Cohort(process, {"x": {"dead->well": 2}}), "Unknown transition"),
        (Cohort(process, {"x": 2}, {"x": [1]}), "one value only"),
        (np.eye(2), "nothing to estimate"),
        ({"a": object()}, "must be a Chain"),
    ]:
        with pytest.raises(jm.InputError, match=message):
            jm.study(truth)


def test_study_file_resolves_relative_paths_and_named_estimators(tmp_path):
    (tmp_path / "p.csv").write_text(",a,b\na,90,10\nb,20,80\n")
    text = "[truth.P]\nmatrix = 'p.csv'\n[estimators.naive]\nmethod = 'mle'\ncovariates = []\n"
    (tmp_path / "s.toml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    settings = read_study(tmp_path / "s.toml")
    assert settings["truth"]["P"].matrix.loc["a", "b"] == pytest.approx(0.1)
    assert settings["estimators"] == {"naive": Estimator("mle", covariates=[])}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"subject = 5\n[truth]\n{MATRIX}", "Did you mean 'subjects'"),
        (f"[truth]\n{MATRIX}\nseed = 1", "Move it above"),
        (f"out = 'elsewhere'\n[truth]\n{MATRIX}", "Unknown setting"),
        (f"estimators = ['os.system']\n[truth]\n{MATRIX}", "Unknown estimator"),
        (f"estimands = [1]\n[truth]\n{MATRIX}", "estimand"),
        ("[truth.P]\nmatrix = [[0.5, 0.1], [0, 1]]", "In the truth 'P'"),
        ("[truth.P]\nstates = ['a']", "needs one of"),
        ("seed = 1", "has no truth"),
        ("seed = ", "not valid TOML"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, text, message):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(jm.InputError, match=message):
        jm.study(**read_study(tmp_path / "s.toml"))
