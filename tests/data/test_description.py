"""The options that `describe` suggests, and the layouts that it rejects."""

import re

import pandas as pd
import pytest

from jaxmarkov import InputError, describe

# Type 1 is a recurrence and type 2 a death. An event that did not occur is censored at the last contact.
EVENT_TYPE_ROWS = pd.DataFrame(
    [
        *[(1, 1, 10, 1), (1, 2, 15, 1)],
        *[(2, 1, 30, 0), (2, 2, 30, 0)],
        *[(3, 1, 5, 1), (3, 2, 40, 0)],
        *[(4, 1, 12, 0), (4, 2, 12, 1)],
    ],
    columns=["id", "etype", "time", "status"],
).assign(sex=[0, 0, 1, 1] * 2)


@pytest.mark.parametrize("type_name", ["etype", "k"])
@pytest.mark.parametrize("state", [None, "status"])
def test_row_per_event_type_is_rejected_with_a_working_remedy(type_name, state):
    table = EVENT_TYPE_ROWS.rename(columns={"etype": type_name})
    with pytest.raises(InputError, match=f"event type .column '{type_name}'") as error:
        describe(table, state=state)
    wide = table.pivot(index="id", columns=type_name, values=["time", "status"])
    wide.columns = [f"{type_name}{event_type}_{name}" for name, event_type in wide.columns]
    events = re.search(r'events="(.*?)"', str(error.value))[1]
    counts = describe(wide, events=events).histories.moves()
    assert counts[f"{type_name}1"]["start"] == 2
    assert counts[f"{type_name}2"].sum() == 2


def test_numbered_columns_in_events_are_not_read_as_visits():
    table = {"time_1": [1, 3], "status_1": [1, 0], "time_2": [2, 3], "status_2": [1, 0]}
    description = describe(table, events="relapse=time_1,status_1,dead=time_2,status_2")
    assert description.histories.moves()["dead"]["relapse"] == 1


def test_event_type_name_alone_is_overridden_by_naming_the_state():
    table = EVENT_TYPE_ROWS[EVENT_TYPE_ROWS["id"].isin([1, 3])]
    with pytest.raises(InputError, match="--state status"):
        describe(table)
    assert describe(table, state="status").options["state"] == "status"


def test_binary_panel_with_visit_numbers_is_not_read_as_event_types():
    table = {"id": [1, 1, 2, 2], "visit": [1, 2, 1, 2], "time": [0, 1, 0, 2], "status": [0, 0, 0, 1]}
    assert describe(table).options == {"subject": "id", "time": "time", "state": "status"}


def test_remedies_extend_missing_and_recode_mappings():
    table = {
        "id": [1, 1, 1, 2, 2, 2],
        "time": [0, 1, 2] * 2,
        "state": ["Mild", "?", "mild", "x", "Mild", "bad"],
    }
    description = describe(table, missing={"state": "x"}, recode={"bad": "severe"})
    assert description.histories.states == ("Mild", "severe")
    assert description.options["missing"] == [{"state": "x"}, "?"]
    assert description.options["recode"] == [{"bad": "severe"}, "mild=Mild"]
