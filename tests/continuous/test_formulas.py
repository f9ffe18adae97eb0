import numpy as np
import pytest

import jaxmarkov as jm
from jaxmarkov.continuous.model import formulas


def test_first_factor_level_is_the_reference(by_x, fitted, table):
    fit = fitted(table.assign(arm=table["x"].map({0: "control", 1: "drug"})), covariates="~ arm")
    assert list(fit.hazard_ratios().index) == [f"{a}->{b}:arm[T.drug]" for a, b in fit.transitions]
    np.testing.assert_allclose(fit.parameters, by_x.parameters, atol=1e-8)
    np.testing.assert_allclose(fit.sojourn({"arm": "drug"}).lower, by_x.sojourn({"x": 1}).lower)
    np.testing.assert_allclose(fit.sojourn().lower, by_x.sojourn().lower)
    with pytest.raises(jm.InputError, match=r"level of arm 'Drug'.*control, drug"):
        fit.sojourn({"arm": "Drug"})
    with pytest.raises(jm.InputError, match=r"Unknown covariate 'x'.*arm"):
        fit.sojourn({"x": 1})


@pytest.mark.parametrize("formula", ["log(`dose (mg)`)", "np.log(`dose (mg)`)", "I(log(`dose (mg)`) + 0)"])
def test_transform_matches_precomputed_column(by_z, fitted, table, formula):
    fit = fitted(table.assign(**{"dose (mg)": np.exp(table["z"])}), covariates=formula)
    np.testing.assert_allclose(fit.parameters, by_z.parameters, atol=1e-8)
    np.testing.assert_allclose(fit.sojourn({"dose (mg)": np.e}).upper, by_z.sojourn({"z": 1}).upper)


def test_interaction_is_averaged_over_omitted_variables():
    columns = {"x": np.array([0.0, 1, 1, 1]), "z": np.array([1.0, 2, 3, 6])}
    terms, design = formulas.build_terms(["C(x) * z"], columns)
    assert list(terms.variables_by_column) == ["C(x)[T.1]", "z", "C(x)[T.1]:z"]
    np.testing.assert_allclose(design, [columns["x"], columns["z"], columns["x"] * columns["z"]])
    np.testing.assert_allclose(terms.evaluate_averaged({"z": np.array([2.0])}, 1).ravel(), [0.75, 2, 1.5])


@pytest.mark.parametrize("formula", ["bs(z, df=4)", "cr(z, df=3)", "poly(z, 2)", "scale(z)"])
def test_new_values_reuse_the_knots_and_centres_of_the_data(formula):
    z = np.random.default_rng(0).normal(size=50)
    terms, design = formulas.build_terms([formula], {"z": z})
    np.testing.assert_allclose(terms.evaluate_averaged({"z": z[:3]}, 3), design[:, :3], atol=1e-12)


@pytest.mark.parametrize(
    ("formula", "names"),
    [
        ("C(g, Treatment('v'))", ["[T.u]", "[T.w]"]),
        ("C(g, Sum)", ["[S.u]", "[S.v]"]),
        ("C(g, contr.treatment('w'))", ["[T.u]", "[T.v]"]),
    ],
)
def test_contrasts(formula, names):
    terms, _ = formulas.build_terms([formula], {"g": np.array(["u", "v", "w"], object)})
    assert [name[-5:] for name in terms.variables_by_column] == names


@pytest.mark.parametrize(
    "formula",
    [
        "I(open('{path}', 'w'))",
        "{{open('{path}', 'w')}}",
        "I(z.to_csv('{path}'))",
        "np.savetxt('{path}', z)",
        "I([open('{path}', 'w') for _ in z])",
        "I((lambda: open('{path}', 'w'))())",
        "C(x, levels=open('{path}', 'w'))",
        "I(z + ('`' == open('{path}', 'w') == '`'))",
        "I(`open`('{path}', 'w'))",
        "I(f\"{{open('{path}', 'w')}}\")",
    ],
)
def test_formula_cannot_execute_code(fitted, table, tmp_path, formula):
    with pytest.raises(jm.InputError, match="formula"):
        fitted(table, covariates=formula.format(path=(tmp_path / "created").as_posix()))
    assert not (tmp_path / "created").exists()
