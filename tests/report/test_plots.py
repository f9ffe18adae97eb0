"""What the plots draw, and what the report says, against closed forms."""

import base64
import functools
import html.parser
import io
import xml.etree.ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import jaxmarkov as jm
from jaxmarkov.report.fit import write_report
from jaxmarkov.report.style import create_page_axes

matplotlib.use("agg")
approx = functools.partial(pytest.approx, rel=1e-4)  # far below a pixel, and above the error of a fit
ALIVE = "$x^$ <b>"
DEAD = "_[red]=1+1"


@pytest.fixture(scope="module")
def table():
    """One constant hazard, doubled in a group, with follow-up of four years."""
    rng = np.random.default_rng(5)
    subject_count = 200
    group = np.arange(subject_count) % 2
    death = rng.exponential(1 / (0.25 * 2**group))
    start = pd.DataFrame(
        {"id": [f"patient{n}" for n in range(subject_count)], "time": 0.0, "state": ALIVE, "group": group}
    )
    end = start.assign(time=death.clip(max=4), state=np.where(death < 4, DEAD, ALIVE))
    return pd.concat([start, end, start.head(1).assign(time=np.nan, id="patient-untimed")])


def fit_model(table, **options):
    return jm.fit(table, subject="id", time="time", state="state", observation="exact", **options)


def compute_crude_rate(table):
    return (table.state == DEAD).sum() / table.time.sum()


@pytest.fixture(scope="module")
def fit(table):
    return fit_model(table, states=[ALIVE, DEAD])


def extract_texts(ax):
    """Return the text that a reader sees."""
    image = io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(image, format="svg")
    return [text.strip() for text in xml.etree.ElementTree.fromstring(image.getvalue()).itertext()]


@pytest.mark.parametrize(
    "name", ["state_diagram", "transition_probabilities", "occupancy", "prevalence", "heatmap", "histories"]
)
def test_plots_return_their_axes_and_show_labels_as_text(fit, name):
    ax = create_page_axes()
    assert getattr(jm.plots, name)(fit, ax=ax) is ax
    assert {ALIVE, DEAD} <= set(extract_texts(ax))
    assert not pyplot.get_fignums()


def test_probabilities_and_survival(fit, table):
    ax = jm.plots.transition_probabilities(fit, until=3)
    pyplot.close(ax.figure)
    times, alive = ax.lines[0].get_data()
    assert times[-1] == 3 and alive == approx(np.exp(-compute_crude_rate(table) * times))
    band = ax.collections[0].get_paths()[0]
    assert band.contains_point((times[30], alive[30])) and not band.contains_point(
        (times[30], alive[30] + 0.2)
    )
    kaplan_meier, model = jm.plots.survival(fit, ax=create_page_axes()).lines
    assert kaplan_meier.get_ydata()[-1] == approx(1 - (table.state == DEAD).sum() / 200)
    assert model.get_ydata() == approx(np.exp(-compute_crude_rate(table) * model.get_xdata()))


def test_prevalence(fit, table):
    expected, observed = jm.plots.prevalence(fit, [0, 2], states=DEAD, ax=create_page_axes()).lines
    assert observed.get_ydata()[1] == approx(((table.state == DEAD) & (table.time <= 2)).sum() / 200)
    assert expected.get_ydata()[1] == approx(1 - np.exp(-2 * compute_crude_rate(table)))


def test_hazard_ratios(fit, table):
    ax = jm.plots.hazard_ratios(fit_model(table, covariates="group"), ax=create_page_axes())
    assert ax.lines[1].get_xdata() == approx(
        compute_crude_rate(table[table.group == 1]) / compute_crude_rate(table[table.group == 0])
    )
    with pytest.raises(jm.InputError, match="no covariates"):
        jm.plots.hazard_ratios(fit, ax=create_page_axes())


def test_diagrams_and_heat_maps_of_known_models():
    p = np.full((6, 6), 0.1) + 0.4 * np.eye(6)
    assert jm.plots.heatmap(jm.Chain(p), ax=create_page_axes()).images[0].get_array().tolist() == p.tolist()
    arrows = [text for text in jm.plots.state_diagram(p, ax=create_page_axes()).texts if not text.get_text()]
    assert len(arrows) == 30
    assert "0.25" in extract_texts(
        jm.plots.state_diagram(jm.Process([[-0.25, 0.25], [0, 0]]), ax=create_page_axes())
    )


def test_histories_of_selected_subjects(table):
    ax = jm.plots.histories(table, ["patient3"], ax=create_page_axes())
    assert ax.collections[1].get_offsets()[:, 0].tolist() == table.time[table.id == "patient3"].tolist()
    with pytest.raises(jm.InputError, match="Unknown subject"):
        jm.plots.histories(table, ["nobody"], ax=create_page_axes())


def test_partition_diagnostics(fit, table):
    ax = jm.plots.crude_rates(fit, ax=create_page_axes())
    first_death = table.time[table.state == DEAD].min()
    assert ax.collections[0].get_offsets()[0].tolist() == approx([first_death / 2, 1 / 200 / first_death])
    half = table[table.group == 0]
    ax = jm.plots.method_gap(fit, fit_model(half, states=[ALIVE, DEAD]), ax=create_page_axes())
    times, difference = ax.lines[-1].get_data()
    assert abs(difference) == approx(
        abs(np.exp(-compute_crude_rate(table) * times) - np.exp(-compute_crude_rate(half) * times)), abs=1e-5
    )


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags = set()
        self.links = []
        self.text = ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_report(table, tmp_path):
    write_report(fit_model(table, covariates="group"), tmp_path / "fit.html", t=2, at={"group": 0})
    page = Page(tmp_path / "fit.html")
    images = [base64.b64decode(link.partition(",")[2]).decode() for link in page.links if link[0] != "#"]
    assert len(images) == 6 and all(link.startswith(("#", "data:image/svg")) for link in page.links)
    assert not page.tags & {"b", "script", "link"}
    baseline = compute_crude_rate(table[table.group == 0])
    assert (
        f"“{ALIVE}”: the mean time until the next transition is {1 / baseline:.1f} time units (" in page.text
    )
    assert f"After 2 time units, the probability is {np.exp(-2 * baseline):.1%} (" in page.text
    assert "Group: 1 versus 0 (reference)" in page.text
    assert f"hazard ratio {compute_crude_rate(table[table.group == 1]) / baseline:.2f} (" in page.text
    assert "1 row with a missing time" in page.text
    assert not any("patient" in text for text in [page.text, *images])
