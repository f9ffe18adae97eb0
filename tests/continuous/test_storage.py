import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm

VERSION_1 = Path(__file__).with_name("version-1.jmfit")


def write_edited_copy(path, directory, edit=lambda document: None, **members):
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(directory / "edited", "w") as target:
        document = json.loads(source.read("fit.json"))
        edit(document)
        replacements = {"fit.json": json.dumps(document), **members}
        for name in source.namelist():
            target.writestr(name, replacements.get(name) or source.read(name))
    return directory / "edited"


def test_save_and_load_round_trip(everything, tmp_path):
    fit = everything[2]
    fit.save(tmp_path / "fit.jmfit")
    loaded = jm.load(tmp_path / "fit.jmfit")
    assert loaded.to_dict() == fit.to_dict()
    pd.testing.assert_frame_equal(loaded.viterbi(), fit.viterbi())
    pd.testing.assert_frame_equal(loaded.simulate(1), fit.simulate(1))


def test_version_1_file_loads(oracle):
    fit = jm.load(VERSION_1)
    assert fit.converged and fit.time_unit == "years"
    assert fit.parameters.loc["a->b:arm[T.drug]", "estimate"] == pytest.approx(0.525154, abs=1e-6)
    expected = oracle(fit.parameters).q({"arm": "drug"})
    np.testing.assert_allclose(fit.intensity({"arm": "drug"}).estimate, expected)


def test_invalid_files_raise_input_error(tmp_path):
    (tmp_path / "truncated").write_bytes(VERSION_1.read_bytes()[:500])
    for path, message in [
        (tmp_path / "absent", "Cannot read"),
        (tmp_path / "truncated", "damaged"),
        (write_edited_copy(VERSION_1, tmp_path, lambda document: document.update(version=3)), "Upgrade"),
    ]:
        with pytest.raises(jm.InputError, match=message):
            jm.load(path)


def test_loading_runs_no_code(tmp_path):
    pickled = io.BytesIO()
    np.save(pickled, np.array([{}], object), allow_pickle=True)
    with pytest.raises(jm.InputError, match="pickle"):
        jm.load(write_edited_copy(VERSION_1, tmp_path, **{"time.npy": pickled.getvalue()}))
    formula = f"I(open('{(tmp_path / 'made').as_posix()}', 'w'))"
    with pytest.raises(jm.InputError, match="formula"):
        jm.load(
            write_edited_copy(
                VERSION_1, tmp_path, lambda document: document["options"].update(covariates=formula)
            )
        )
    assert not (tmp_path / "created").exists()


def test_version_1_preserves_conventions_and_separates_identifiers(tmp_path):
    notices = [
        "Left out 2 rows with a missing arm: subject Ann (row 4), subject Ann (row 5).",
        "Skipped row 90 below the table, which begins 'Ann'.",
    ]
    fit = jm.load(write_edited_copy(VERSION_1, tmp_path, lambda document: document.update(notices=notices)))
    assert all("Ann" in notice.identifiers and "Ann" not in notice.message for notice in fit.notices)
    fit.save(tmp_path / "resaved.jmfit")
    resaved = jm.load(tmp_path / "resaved.jmfit")
    assert "Ann" not in " ".join(resaved.notices)
    assert resaved.bound.spec.advance is False
    assert not any(resaved.bound.conventions)
