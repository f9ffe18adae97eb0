import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov import cli
from jaxmarkov.continuous import api
from jaxmarkov.continuous.estimation import multistart
from jaxmarkov.continuous.model.spec_parsing import parse_model_spec

EXAMPLES = Path(__file__).parents[2] / "examples"
MODEL = shlex.quote(str(EXAMPLES / "clinic.toml"))


@pytest.fixture
def run_command(monkeypatch, capsys, tmp_path):
    """Run the command in an empty directory. Returns its exit code, output and notices."""

    def run_command(arguments):
        monkeypatch.setattr(sys, "argv", ["jaxmarkov", "fit", *shlex.split(arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    return run_command


@pytest.fixture
def capture_spec(run_command, monkeypatch):
    """Return what the command would pass to `jm.fit`."""

    def capture_spec(arguments):
        captured = {}

        def spy(source, **settings):
            captured.update(settings, data=source)
            raise jm.InputError("Stopped.")

        monkeypatch.setattr(api, "fit", spy)
        assert run_command(arguments)[2] == "Error: Stopped.\n"
        return parse_model_spec(captured), captured["data"]

    return capture_spec


def test_flags_mirror_the_keywords(capture_spec):
    spec, _ = capture_spec(
        'data.csv --time t --transitions "1->2, 2->1" --transitions "2->3" --exact-entry 3 --censored 99=1,2 '
        '--covariates "1->2,2->1: age + I(x == 1)" --covariates "2->3=age:x" --equal "1->2:age,2->1:age" '
        '--fixed "1->2=-1,2->3:age:x=0" --breaks 5,10 --breaks age=50,65 --weights w --cluster site '
        '--misclassification "1->2" --known k --initial 1=0.9,2=0.1 --start-values "2->1=-2"'
    )
    expected = {
        "time": "t",
        "transitions": [(1, 2), (2, 1), (2, 3)],
        "exact_entry": 3,
        "censored": {99: [1, 2]},
        "covariates": {"1->2": "age + I(x == 1)", "2->1": "age + I(x == 1)", "2->3": "age:x"},
        "equal": [["1->2:age", "2->1:age"]],
        "fixed": {"1->2": -1, "2->3:age:x": 0},
        "breaks": {"t": [5, 10], "age": [50, 65]},
        "weights": "w",
        "cluster": "site",
        "misclassification": ["1->2"],
        "known": "k",
        "initial": {1: 0.9, 2: 0.1},
        "start_values": {"2->1": -2},
    }
    assert spec == parse_model_spec(expected)


def test_flags_override_the_model_file(capture_spec):
    spec, data = capture_spec(f"{MODEL} --covariates age --breaks 2 --breaks age=60")
    assert Path(data) == EXAMPLES / "clinic.csv"
    assert (spec.subject, spec.covariates) == ("patient", "age")
    assert spec.breaks == {"years": (2,), "age": (60,)}
    assert capture_spec(f"other.csv --model {MODEL}")[1] == "other.csv"


def test_json_csv_and_a_saved_fit_agree_with_python(run_command):
    code, stdout, _ = run_command(
        f"{MODEL} --json --save fit.jmfit --csv out --show survival,simulated --from-state mild"
    )
    fit = jm.load("fit.jmfit")
    document = json.loads(stdout)
    assert code == 0 and document["converged"] and document["loglik"] == fit.loglik
    assert document["parameters"] == fit.parameters.to_dict("index")
    assert document["survival"]["estimate"] == fit.survival(5, {"treated": 1}, initial="mild").estimate
    probabilities = fit.transition_matrix(5, {"treated": 1}).to_frame()
    np.testing.assert_allclose(pd.read_csv("out/transition_matrix.csv")["upper"], probabilities["upper"])
    assert len(pd.read_csv("out/simulated.csv")) == len(document["simulated"])
    # The sample data were simulated with these effects of treatment.
    effects = fit.parameters.iloc[7:]
    assert (abs(effects["estimate"] - [-0.5, 0, 0.3, -0.4, 0, 0, 0]) < 3 * effects["se"]).all()

    code, stdout, _ = run_command("--load fit.jmfit --at treated=1 --t 5 --level 0.9 --profile 'well->mild'")
    assert code == 0 and max(map(len, stdout.splitlines())) <= 80
    assert "over 5 years, with 90% intervals" in stdout and "Profile-likelihood" in stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give the FILE"),
        ("absent.toml", "Cannot read 'absent.toml'"),
        ("--load absent.jmfit", "Cannot read"),
        (f"{MODEL} --load fit.jmfit", "leave out the data"),
        (f"{MODEL} --transitions well-", "in --transitions"),
        (f"{MODEL} --fixed 3", "NAME=VALUE"),
        (f"{MODEL} --show survivl", "Did you mean 'survival'"),
        (f"{MODEL} --level 95", "--level must lie between"),
        (f"{MODEL} --t=-1", "negative"),
        (f"{MODEL} --bootstrap 1", "at least 2"),
        (f"{MODEL} --labels treated", "NAME=TEXT"),
        (f"{MODEL} --figures out --figure-formats gif", "figure format"),
        (f"{MODEL} --latex out --report out/a.tex", "also writes"),
        (f"{MODEL} --save {MODEL}", "input"),
        (f"{MODEL} --save same --report same", "same file"),
    ],
)
def test_bad_input_exits_with_2(run_command, arguments, message):
    code, stdout, error = run_command(arguments)
    assert (code, stdout) == (2, "") and message in error


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data = clinic.csv", "not valid TOML"),
        ('data = "clinic.csv"\ncovariate = "age"', "Did you mean 'covariates'"),
        ('data = "clinic.csv"\nweights = ["w"]', "name of a column"),
        ('data = "clinic.csv"\nrobust = "no"', "true or false"),
        ('data = "clinic.csv"\n[results]\ntimes = 5\nrewads = 1', "Did you mean 'rewards'"),
    ],
)
def test_invalid_model_file_exits_with_2(run_command, text, message):
    Path("model.toml").write_text(text)
    code, _, error = run_command("model.toml")
    assert code == 2 and message in error


def test_no_convergence_exits_with_1(run_command, monkeypatch):
    run_multistart = multistart.run_multistart
    monkeypatch.setattr(
        multistart, "run_multistart", lambda *arguments: run_multistart(*arguments)._replace(status=2)
    )
    code, stdout, notices = run_command(MODEL)
    assert code == 1 and "NOT CONVERGED (step limit)" in stdout and "--start-values" in notices


def test_help_and_input_errors_do_not_import_jax():
    script = f"""
import sys
from jaxmarkov import cli
model = {str(EXAMPLES / "clinic.toml")!r}
mistakes = ["--covariates", "log(sex)"], ["--cluster", "years"], ["--start-values", "a=1"], ["--level", "9"]
for words in ["--help"], ["--load", model], *([model, *words] for words in mistakes):
    sys.argv = ["jaxmarkov", "fit", *words]
    try:
        cli.main()
    except SystemExit as stop:
        assert stop.code == (0 if words == ["--help"] else 2), words
    assert "jax" not in sys.modules, words
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def test_advance_goes_to_the_fit_unless_it_is_under_results(capture_spec):
    assert capture_spec("data.csv --covariates age --advance age")[0].advance == ("age",)
    assert capture_spec("data.csv --no-advance")[0].advance is False
    Path("model.toml").write_text('data = "data.csv"\nadvance = false\n[results]\nadvance = "age"')
    assert capture_spec("model.toml")[0].advance is False


def test_events_from_a_model_file_with_annual_discount(run_command):
    rows = [f"{n % 2},{n // 2},{1 + n % 4},{int(n < 10)}" for n in range(20)]
    Path("data.csv").write_text("\n".join(["site,id,years,died", *rows]))
    Path("model.toml").write_text(
        'data = "data.csv"\nsubject = ["site", "id"]\ninitial_state = "alive"\ntime_unit = "years"\n'
        'events = { dead = ["years", "died"] }\n[results]\nannual_discount = 0.035'
    )
    for arguments in ("", "--subject site,id"):
        code, stdout, error = run_command(
            f"model.toml --show length-of-stay --from-state alive --json {arguments}"
        )
        assert code == 0, error
        expected = 1 / (10 / 50 + np.log(1.035))
        assert json.loads(stdout)["length_of_stay"]["estimate"]["alive"] == pytest.approx(expected, rel=1e-4)


def test_prevalence_times_count_from_entry_when_time_is_age(run_command):
    rows = [f"{n},60,alive\n{n},{61 + n},dead" for n in range(10)]
    Path("data.csv").write_text("\n".join(["subject,age,state", *rows]))
    code, stdout, error = run_command(
        "data.csv --time age --observation exact --show prevalence --t 3 --json"
    )
    assert code == 0, error
    deaths = {
        row["time"]: row["observed"] for row in json.loads(stdout)["prevalence"] if row["state"] == "dead"
    }
    assert deaths == {60: 0, 63: 3}


@pytest.mark.parametrize(
    "arguments", ["--csv . --save sojourn.csv", "--csv out --report out", "other.csv --report data.csv"]
)
def test_outputs_do_not_overwrite_each_other_or_files_named_in_the_model(run_command, arguments):
    Path("data.csv").write_text("original")
    Path("model.toml").write_text('data = "data.csv"')
    code, _, error = run_command(f"--model model.toml {arguments}")
    assert code == 2 and ("also writes" in error or "input file" in error)
    assert Path("data.csv").read_text() == "original"


@pytest.fixture
def trial_model(run_command):
    """Write a model of two arms, each with 200 years of follow-up, and with 60 and 30 deaths."""
    rows = [
        f"{arm},{1 + 2 * (n % 2)},{int(n < death_count)}"
        for arm, death_count in (("placebo", 60), ("drug", 30))
        for n in range(100)
    ]
    Path("data.csv").write_text("\n".join(["arm,years,died", *rows]))
    Path("model.toml").write_text(
        'data = "data.csv"\ninitial_state = "alive"\ntime_unit = "years"\ncovariates = "arm"\n'
        'events = { dead = ["years", "died"] }\n[results]\nt = 2\ncontrast = { arm = ["placebo", "drug"] }\n'
        'title = "A trial"\nlabels = { arm = "Treatment" }'
    )
    return "model.toml"


@pytest.mark.slow
def test_contrast_gives_each_arm_with_the_difference_and_the_ratio(run_command, trial_model):
    code, stdout, error = run_command(f"{trial_model} --show survival --json")
    assert code == 0, error
    contrast = json.loads(stdout)["survival_contrast"]
    placebo, drug = np.exp([-0.6, -0.3])
    expected = {
        "placebo": placebo,
        "drug": drug,
        "drug - placebo": drug - placebo,
        "drug / placebo": drug / placebo,
    }
    assert contrast["estimate"] == pytest.approx(expected, rel=1e-4)
    se = np.sqrt((0.6 * placebo) ** 2 / 60 + (0.3 * drug) ** 2 / 30)
    assert contrast["se"]["drug - placebo"] == pytest.approx(se, rel=1e-3)

    code, stdout, error = run_command(f"{trial_model} --contrast arm --from-state alive --csv out")
    assert code == 0 and max(map(len, stdout.splitlines())) <= 80, error
    table = pd.read_csv("out/length_of_stay_contrast.csv").set_index(["contrast", "state"])
    expected_difference = (1 - placebo) / 0.3 - (1 - drug) / 0.15
    assert table.loc[("placebo - drug", "alive"), "estimate"] == pytest.approx(expected_difference, rel=1e-4)
    assert "Unknown level of arm" in run_command(f"{trial_model} --contrast arm=drug,none")[2]


@pytest.mark.slow
def test_report_tables_and_figures_take_the_labels(run_command, trial_model):
    code, _, error = run_command(
        f"{trial_model} --labels 'arm:drug=5 mg, twice' --report r.html --latex paper --figures paper"
    )
    assert code == 0, error
    page = Path("r.html").read_text("utf-8")
    assert "<h1>A trial</h1>" in page and "Treatment: " in page and "5 mg, twice" in page
    ratios = Path("paper/hazard_ratios.tex").read_text("utf-8")
    assert r"placebo versus 5 mg, twice (reference) & alive $\rightarrow$ dead & 2.00 (" in ratios
    assert "drug - placebo" in Path("paper/occupancy_contrast.tex").read_text("utf-8")
    assert Path("paper/survival.pdf").read_bytes().startswith(b"%PDF")
    assert "5 mg, twice" in Path("paper/survival.svg").read_text("utf-8")


def test_priors_and_smoothing_flags_mirror_the_keywords(capture_spec):
    spec, _ = capture_spec(
        'data.csv --priors "1->2=-2,1,1->2:x=0,0.5" --priors "2->3=-1,2" --smoothing "1->2:s(x, df=4)=0.1"'
    )
    assert spec.priors == {"1->2": (-2, 1), "1->2:x": (0, 0.5), "2->3": (-1, 2)}
    assert spec.smoothing == {"1->2:s(x, df=4)": 0.1}


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--chain-count 2", "only with --posterior"), ("--posterior 100 --bootstrap 100", "omit --bootstrap")],
)
def test_conflicting_posterior_flags_are_refused(run_command, flags, message):
    code, _, error = run_command(f"{MODEL} {flags}")
    assert code and message in error


@pytest.mark.slow
def test_model_file_samples_the_posterior(run_command):
    Path("data.csv").write_text("subject,time,state\n1,0,a\n1,1,b\n2,0,a\n2,3,a\n")
    Path("model.toml").write_text(
        'data = "data.csv"\nobservation = "exact"\npriors = { "a->b" = [-1, 1] }\n'
        "[results]\nposterior = 200\nchain_count = 2\nseed = 1\n"
    )
    code, output, notices = run_command("model.toml --json --csv tables --report page.html")
    fit = jm.fit("data.csv", observation="exact", priors={"a->b": [-1, 1]})
    expected = fit.sample_posterior(200, chain_count=2, seed=1)
    document = json.loads(output)
    assert not code and "effective sample size" in notices
    assert document["log_posterior"] == pytest.approx(fit.log_posterior)
    assert document["parameters"]["a->b"] == pytest.approx(expected.parameters.iloc[0].to_dict())
    np.testing.assert_allclose(pd.read_csv("tables/posterior_draws.csv")["a->b"], expected.draws["a->b"])
    page = Path("page.html").read_text(encoding="utf-8")
    assert "credible intervals" in page and "normal prior with mean -1" in page
