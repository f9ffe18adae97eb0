"""Covariate formulas: which columns they use, and the design that they give for any values.

Formulas also come from model files and saved fits, so they may call only the functions listed here.
"""

import ast
import dataclasses
import functools
import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model import expressions, formula_limits
from jaxmarkov.continuous.model.expressions import MATH_FUNCTIONS, Columns
from jaxmarkov.data import format_label
from jaxmarkov.data.limits import MAX_DESIGN_CELLS, MAX_PARAMETERS
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list

if TYPE_CHECKING:
    from formulaic import ModelSpec as FormulaicSpec
    from formulaic.parser.types import Factor

_FUNCTIONS = {
    *MATH_FUNCTIONS,
    *(f"np.{name}" for name in MATH_FUNCTIONS),
    *("C", "I", "bs", "cc", "center", "cr", "cs", "poly", "s", "scale", "Treatment", "Sum"),
    *("contr.treatment", "contr.sum", "contr.helmert", "contr.poly", "contr.diff"),
}
_R_REPLACEMENTS = {"factor": "C(x)", "ns": "cr(x, df=3)", "relevel": "C(x, Treatment('level'))"}
_SYNTAX = (ast.Expression, ast.Constant, ast.BinOp, ast.UnaryOp, ast.Compare, ast.List, ast.Tuple)
_SYNTAX_PARTS = (ast.keyword, ast.operator, ast.unaryop, ast.cmpop, ast.expr_context)
_PLAIN_SUM = re.compile(r"[^\W\d][\w.]*(\s*\+\s*[^\W\d][\w.]*)*")


def _scan_variables(expression: str) -> dict[str, bool]:
    """Return the columns in a Python expression, each with whether `C` makes it a factor."""
    try:
        # Use formulaic's parser for backticks, so that the validated code is the code that it evaluates.
        parsed = expressions.parse_expression(expression)
    except SyntaxError:
        raise InputError(f"Cannot read {expression.strip()!r} in the formula.") from None
    variables: dict[str, bool] = {}

    def visit(node: ast.AST, is_factor: bool = False) -> None:
        text = ast.unparse(node)
        if isinstance(node, ast.Name):
            name = parsed.aliases.get(text, text)
            variables[name] = is_factor or variables.get(name, False)
        elif isinstance(node, ast.Call):
            function = ast.unparse(node.func)
            if function in _R_REPLACEMENTS:
                raise InputError(f"In a formula, write {_R_REPLACEMENTS[function]} for R's {function}(x).")
            if function not in _FUNCTIONS:
                known = sorted(name for name in _FUNCTIONS if not name.startswith("np."))
                raise build_unknown_name_error("formula function", function, known)
            for index, child in enumerate([*node.args, *node.keywords]):
                if not (function == "C" and index and ast.unparse(child) in _FUNCTIONS):  # a contrast
                    visit(child, function == "C" and index == 0)
        elif isinstance(node, ast.BitXor):
            raise InputError("Inside a function in a formula, write a power with **, as in I(age**2).")
        elif isinstance(node, _SYNTAX + _SYNTAX_PARTS):
            for part in ast.iter_child_nodes(node):
                visit(part)
            if isinstance(node, ast.BinOp):
                formula_limits.check_constant_operation(node)
        elif text not in _FUNCTIONS and text != "np.pi":
            raise InputError(
                f"A formula cannot hold {text!r}. Put a non-identifier name in `backticks`, "
                "or compute a new column."
            )

    visit(parsed.node)
    return variables


def _scan_factor(factor: Factor) -> dict[str, bool]:
    method = factor.eval_method.value
    return (
        _scan_variables(factor.expr)
        if method == "python"
        else {factor.expr: False}
        if method == "lookup"
        else {}
    )


@functools.lru_cache(maxsize=256)
def parse_variables(formula: str) -> dict[str, bool]:
    """Return the columns that a formula uses, each with whether `C` makes it a factor.

    >>> parse_variables("age * C(stage) + log(dose)")
    {'age': False, 'stage': True, 'dose': False}
    """
    if _PLAIN_SUM.fullmatch(formula):
        return {name.strip(): False for name in formula.split("+")}
    import formulaic

    try:
        formula_limits.check_term_count(formula)
        terms = formulaic.Formula(formula)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f'Cannot read the formula "{formula}": {cause} Write it like "age + sex", with backticks around '
            "a name that contains spaces or symbols."
        ) from None
    if not isinstance(terms, formulaic.SimpleFormula) or "1" not in map(str, terms):
        raise InputError(
            f'The formula "{formula}" must be one-sided and keep its intercept, like "age + sex".'
        )
    variables: dict[str, bool] = {}
    for factor in dict.fromkeys(factor for term in terms for factor in term.factors):
        for name, is_factor in _scan_factor(factor).items():
            variables[name] = is_factor or variables.get(name, False)
    return variables


@dataclasses.dataclass(frozen=True)
class Terms:
    """The design columns of all formulas, without the intercept, with their state from the data."""

    formulas: dict[str, FormulaicSpec | None]  # None for a plain sum, which needs no formulaic
    columns_by_formula: dict[str, tuple[str, ...]]  # each formula's design columns
    variables_by_column: dict[str, frozenset[str]]  # the variables that each design column uses
    data: Columns  # each variable at the rows that start an interval
    levels: dict[str, dict[str, Any]]  # for each factor, its values by label
    ordered: frozenset[str]  # the factors whose levels are in a declared order
    factors: dict[str, list[expressions.Factor]]  # each formula's calls to `C`
    centre_splines: bool

    @functools.cached_property
    def _means(self) -> np.ndarray:
        return self.evaluate(self.data).mean(axis=1)

    @functools.cached_property
    def _upper_limits(self) -> dict[tuple[str, str], float]:
        return {}

    def find_upper_limit(self, formula: str, name: str) -> float:
        """Return the value of `name` at which a spline's range or a factor's levels end, or infinity."""
        if name not in parse_variables(formula) or not ("bs(" in formula or self.factors[formula]):
            return np.inf
        row = {variable: values[[self.data[name].argmax()]] for variable, values in self.data.items()}

        def is_defined(value: float) -> bool:
            try:
                self._evaluate_formula(formula, row | {name: np.array([value])})
            except InputError:
                return False
            return True

        if (formula, name) not in self._upper_limits:
            lower = float(row[name][0])
            upper = lower + 1000 * (np.ptp(self.data[name]) + abs(lower) + 1)
            if is_defined(upper):
                lower = np.inf
            while upper - lower > 1e-12 * (abs(upper) + 1):
                middle = (lower + upper) / 2
                if is_defined(middle):
                    lower = middle
                else:
                    upper = middle
            self._upper_limits[formula, name] = lower
        return self._upper_limits[formula, name]

    def _evaluate_formula(self, formula: str, columns: Columns) -> dict[str, np.ndarray]:
        specification = self.formulas[formula]
        if specification is None:
            encoded = (_encode_variable(name, columns, self.levels) for name in parse_variables(formula))
            return {column: values for variable in encoded for column, values in variable.items()}
        for factor in self.factors[formula]:
            factor.check_levels(columns)
        table = _build_table(formula, columns, self.levels, self.ordered)
        return _materialize_formula(specification, formula, table, self.centre_splines)[1]

    def evaluate(self, columns: Columns, advancing: Collection[str] = ()) -> np.ndarray:
        """Return the design [column, row]. `advancing` variables stop at their `find_upper_limit`."""
        design_columns: dict[str, np.ndarray] = {}
        for formula in self.formulas:
            limited = {
                name: np.minimum(columns[name], self.find_upper_limit(formula, name)) for name in advancing
            }
            design_columns |= self._evaluate_formula(formula, {**columns, **limited})
        return np.array([design_columns[name] for name in self.variables_by_column], dtype=float)

    def list_switches(self, advancing: Collection[str], training: Columns) -> list[expressions.Expression]:
        """Return the `expressions.list_switches` of `advancing` variables, with state from `training`."""
        switches = [
            switch
            for formula, specification in self.formulas.items()
            if specification is not None and advancing
            for switch in expressions.list_switches(formula)
            if switch.variables & set(advancing)
        ]
        for switch in switches:
            switch.evaluate(training)
        return switches

    def parse_values(self, name: str, values: Sequence[object]) -> np.ndarray:
        """Return a user's values of a variable in the representation of `data`."""
        if name not in self.levels:
            parsed = pd.to_numeric(pd.Series(values), errors="coerce").to_numpy(float, na_value=np.nan)
            if not np.isfinite(parsed).all():
                invalid_value = np.asarray(values, object)[~np.isfinite(parsed)][0]
                raise InputError(f"The covariate {name} needs a number, not {invalid_value!r}.")
            return parsed
        codes, distinct = pd.factorize(np.asarray(values, object), use_na_sentinel=False)
        for value in distinct:
            if format_label(value) not in self.levels[name]:
                raise build_unknown_name_error(f"level of {name}", format_label(value), self.levels[name])
        return np.array(
            [self.levels[name][format_label(value)] for value in distinct], self.data[name].dtype
        )[codes]

    def evaluate_averaged(
        self, columns: Columns, row_count: int, advancing: Collection[str] = ()
    ) -> np.ndarray:
        """Return the design [column, row], averaged over the data for variables not in `columns`."""
        if not self.variables_by_column:
            return np.zeros((0, row_count))
        averaged_names = [name for name in self.data if name not in columns]
        placeholders = {name: np.repeat(self.data[name][:1], row_count) for name in averaged_names}
        design = self.evaluate({**columns, **placeholders}, advancing)
        is_averaged = np.array(
            [bool(variables - set(columns)) for variables in self.variables_by_column.values()]
        )
        is_mixed = is_averaged & [
            bool(variables & set(columns)) for variables in self.variables_by_column.values()
        ]
        if is_averaged.any():
            design[is_averaged] = self._means[is_averaged, None]
        if is_mixed.any():
            proportions = pd.DataFrame({name: self.data[name] for name in averaged_names}).value_counts(
                normalize=True
            )
            if row_count * len(proportions) * len(design) > MAX_DESIGN_CELLS:
                raise InputError(
                    f"Too many predictions to average over {format_list(averaged_names)}. "
                    "Give their values in `at`."
                )
            crossed = {name: np.repeat(values, len(proportions)) for name, values in columns.items()}
            for name in averaged_names:
                crossed[name] = np.tile(
                    np.array(proportions.index.get_level_values(name), self.data[name].dtype), row_count
                )
            expanded = self.evaluate(crossed, advancing).reshape(len(design), row_count, -1)
            design[is_mixed] = expanded[is_mixed] @ proportions.to_numpy()
        if not np.isfinite(design).all():
            column = list(self.variables_by_column)[np.flatnonzero(~np.isfinite(design).all(axis=1))[0]]
            raise InputError(
                f"{column} is not finite at these covariate values. Choose values like the data's."
            )
        return design


def _is_plain_sum(formula: str, columns: Columns, levels: Mapping[str, Mapping[str, Any]]) -> bool:
    """Return whether `formula` adds numbers and text factors, and its design is within the limits."""
    if not _PLAIN_SUM.fullmatch(formula):
        return False
    factor_levels = [level for name in parse_variables(formula) for level in levels.get(name, {}).values()]
    max_level_count = min(MAX_PARAMETERS, MAX_DESIGN_CELLS // max(1, *map(len, columns.values())))
    return len(factor_levels) <= max_level_count and all(isinstance(level, str) for level in factor_levels)


def _encode_variable(
    name: str, columns: Columns, levels: Mapping[str, Mapping[str, Any]]
) -> dict[str, np.ndarray]:
    """Return the design columns of one variable of a plain sum, with treatment contrasts for a factor."""
    if name not in levels:
        return {name: columns[name]}
    codes, distinct = pd.factorize(columns[name])
    contrasted_levels = list(levels[name].values())[1:]
    return {f"{name}[T.{level}]": 1.0 * (distinct == level)[codes] for level in contrasted_levels}


def _build_table(
    formula: str, columns: Columns, levels: Mapping[str, Mapping[str, Any]], ordered: Collection[str]
) -> pd.DataFrame:
    table = pd.DataFrame({name: columns[name] for name in parse_variables(formula)})
    for name in table.columns.intersection(list(levels)):
        if table[name].dtype.kind != "f":
            table[name] = table[name].astype(object)
        elif all(value.is_integer() for value in levels[name].values()):
            table[name] = table[name].astype(int)  # so that a level reads 2, not 2.0
        if name in ordered:
            categories = np.array(list(levels[name].values()), table[name].dtype)
            table[name] = pd.Categorical(table[name], categories, ordered=True)
    return table


def _materialize_formula(
    specification: FormulaicSpec | str, formula: str, table: pd.DataFrame, centre_splines: bool
) -> tuple[FormulaicSpec, dict[str, np.ndarray]]:
    import formulaic

    context = expressions.build_context(centre_splines)
    try:
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            matrix = formulaic.model_matrix(specification, table, context=context, na_action="ignore")
    except (formulaic.errors.FormulaicError, ArithmeticError, TypeError, ValueError) as error:
        raise InputError(f'Cannot compute the formula "{formula}": {error}') from None
    return matrix.model_spec, {name: matrix[name].to_numpy(float) for name in matrix.columns[1:]}


def _build_levels(name: str, values: np.ndarray, declared: Sequence[str]) -> dict[str, Any]:
    distinct = sorted(pd.unique(values).tolist())
    ranks = {level: rank for rank, level in enumerate(declared)}
    distinct.sort(key=lambda value: ranks.get(format_label(value), len(ranks)))
    if values.dtype.kind == "O" and not declared:
        is_numeric = np.isfinite(pd.to_numeric(pd.Series(distinct), errors="coerce").to_numpy(float))
        if is_numeric.sum() >= 10 * (~is_numeric).sum() > 0:
            raise InputError(
                f"The covariate {name} holds numbers, but also "
                f"{format_list(np.array(distinct)[~is_numeric])}. Correct those cells, "
                "or empty them if they are missing."
            )
    if len(distinct) > MAX_PARAMETERS or len(distinct) * len(values) > MAX_DESIGN_CELLS:
        raise InputError(f"The factor {name} has {len(distinct):,} levels, too many to fit. Group them.")
    return {format_label(value): value for value in distinct}


def list_factors(formulas: Sequence[str], columns: Columns) -> list[str]:
    """Return the variables that are categorical: those that hold text, or are the argument of `C`."""
    pairs = (pair for formula in formulas for pair in parse_variables(formula).items())
    return sorted({name for name, is_factor in pairs if is_factor or columns[name].dtype.kind == "O"})


def build_terms(
    formulas: Sequence[str],
    columns: Columns,
    *,
    training: Columns | None = None,
    declared_levels: Mapping[str, Sequence[str]] | None = None,
    interaction_only: str | None = None,
    centre_splines: bool = True,
) -> tuple[Terms, np.ndarray]:
    """Return the terms of the formulas, and their design [column, row] for `training`.

    Args:
        formulas: The distinct formulas.
        columns: Each variable at the rows that start an interval, without missing values.
        training: The values that determine levels, knots and centres. By default, `columns`.
        declared_levels: The order of a factor's levels, if it is not sorted order.
        interaction_only: A variable whose main effect is omitted.
        centre_splines: See `expressions.build_context`.
    """
    training = training or columns
    declared = declared_levels or {}
    levels = {
        name: _build_levels(name, training[name], declared.get(name, ()))
        for name in list_factors(formulas, training)
    }
    ordered = frozenset(levels.keys() & declared.keys())
    specifications: dict[str, FormulaicSpec | None] = {}
    variables_by_column: dict[str, frozenset[str]] = {}
    factors: dict[str, list[expressions.Factor]] = {formula: [] for formula in formulas}
    columns_by_formula = {}
    design: dict[str, np.ndarray] = {}
    for formula in formulas:
        names = parse_variables(formula)
        if _is_plain_sum(formula, training, levels) and interaction_only not in names:
            specifications[formula] = None
            design_columns: dict[str, np.ndarray] = {}
            for name in names:
                encoded = _encode_variable(name, training, levels)
                design_columns |= encoded
                variables_by_column |= dict.fromkeys(encoded, frozenset([name]))
        else:
            formula_limits.check_design_size(formula, training, levels)
            calls = [part for part in expressions.list_subexpressions(formula) if part.function == "C"]
            factors[formula] = [expressions.learn_factor(call, training) for call in calls]
            for factor in factors[formula]:
                factor.check_levels(training)
            table = _build_table(formula, training, levels, ordered)
            specification, design_columns = _materialize_formula(formula, formula, table, centre_splines)
            specifications[formula] = specification
            for term, _, term_columns in (specification.structure or [])[1:]:
                variables = frozenset(name for factor in term.factors for name in _scan_factor(factor))
                if variables != {interaction_only}:
                    variables_by_column |= dict.fromkeys(term_columns, variables)
        columns_by_formula[formula] = tuple(name for name in design_columns if name in variables_by_column)
        design |= design_columns
    terms = Terms(
        formulas=specifications,
        columns_by_formula=columns_by_formula,
        variables_by_column=variables_by_column,
        data={name: columns[name] for formula in formulas for name in parse_variables(formula)},
        levels=levels,
        ordered=ordered,
        factors=factors,
        centre_splines=centre_splines,
    )
    return terms, np.array([design[name] for name in variables_by_column], dtype=float)
