"""Notices keep subject labels and row numbers in a separate field."""

import numpy as np

from jaxmarkov.data import load_histories, omit_identifiers


def test_reader_notices_omit_subjects_and_row_numbers():
    table = {
        "id": ["Ann", "Ann", "Ann", "Ann", None, "Bob", "Bob"],
        "time": [0, 1, None, 3, 4, 0, 1],
        "state": ["a", None, "b", "b", "a", "a", "b"],
    }
    histories = load_histories(table).drop(np.array([False, False, True, True]), "with weight 0")
    assert "subject Ann (row 2)" in " ".join(histories.notices)
    assert omit_identifiers(histories.notices) == (
        "Left out 1 row with no subject.",
        "Left out 1 row with a missing time.",
        "Left out 1 row with a missing state.",
        "Left out 2 rows with weight 0, which removes 1 subject.",
    )
