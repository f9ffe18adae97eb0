"""Subexpressions of a formula, evaluated without building its design.

`formulas.parse_variables` must have accepted a formula before it is passed to this module.
"""

import ast
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model.splines import compute_smooth_basis
from jaxmarkov.data import format_label
from jaxmarkov.errors import InputError, format_list

MATH_FUNCTIONS = {
    name: getattr(np, name)
    for name in (
        *("abs", "clip", "cos", "exp", "floor", "log", "log10", "log1p", "log2"),
        *("maximum", "minimum", "sin", "sqrt", "where"),
    )
}

Columns = Mapping[str, np.ndarray]


@functools.cache
def build_context(centre_splines: bool) -> dict[str, Callable[..., object]]:
    """Return the functions that formulas use in addition to, or instead of, formulaic's.

    A full cubic spline basis sums to 1, like the intercept. `centre_splines` removes that direction.
    """
    from formulaic.transforms import TRANSFORMS, stateful_transform

    def wrap_spline(name: str) -> Callable[..., object]:
        def compute_basis(x: object, *args: object, _state: object = None, **keywords: object) -> object:
            # With explicit knots, `df` must equal the size of the unconstrained basis.
            if len(args) < 2 and not ("knots" in keywords and (args or "df" in keywords)):
                keywords.setdefault("constraints", "center")
            return TRANSFORMS[name](x, *args, _state=_state, **keywords)

        return stateful_transform(compute_basis)

    splines = {name: wrap_spline(name) for name in ("cr", "cs", "cc") if centre_splines}
    return MATH_FUNCTIONS | splines | {"s": stateful_transform(compute_smooth_basis)}


@dataclasses.dataclass(frozen=True)
class Expression:
    """A node of a factor's syntax tree. Its first evaluation fixes the state of `center`, `scale`, etc."""

    node: ast.expr
    aliases: dict[str, str]  # the column name for each identifier that replaces a name in backticks
    state: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def variables(self) -> set[str]:
        """The names that the expression reads."""
        names = (node.id for node in ast.walk(self.node) if isinstance(node, ast.Name))
        return {self.aliases.get(name, name) for name in names}

    @property
    def function(self) -> str:
        """The name of the function called, or "" if the node is not a call."""
        return ast.unparse(self.node.func).removeprefix("np.") if isinstance(self.node, ast.Call) else ""

    def get_argument(self, name: str, position: int) -> Expression | None:
        """Return the argument of a call that has this keyword or position."""
        if not isinstance(self.node, ast.Call):
            return None
        keyword_nodes = [keyword.value for keyword in self.node.keywords if keyword.arg == name]
        nodes = keyword_nodes or self.node.args[position : position + 1]
        return Expression(node=nodes[0], aliases=self.aliases) if nodes else None

    def walk(self) -> Iterator[Expression]:
        """Yield this expression and all of its subexpressions."""
        for node in ast.walk(self.node):
            if isinstance(node, ast.expr):
                yield Expression(node=node, aliases=self.aliases)

    def evaluate(self, columns: Columns) -> Any:
        """Return the expression's value."""
        from formulaic.transforms import TRANSFORMS
        from formulaic.utils.stateful_transforms import stateful_eval

        aliased = {alias: columns[name] for alias, name in self.aliases.items() if name in columns}
        environment = {**TRANSFORMS, **MATH_FUNCTIONS, **columns, **aliased}
        code = ast.unparse(self.node)
        try:
            with np.errstate(all="ignore"):
                return stateful_eval(code, environment, None, self.state, None)
        except (ArithmeticError, AttributeError, NameError, TypeError, ValueError) as error:
            raise InputError(f"Cannot compute {code} in the formula: {error}") from None


def parse_expression(text: str) -> Expression:
    """Parse a factor's Python code as formulaic does."""
    from formulaic.utils.code import sanitize_variable_names

    aliases: dict[str, str] = {}
    code = sanitize_variable_names(text, {}, aliases)
    return Expression(node=ast.parse(code, mode="eval").body, aliases=aliases)


def list_subexpressions(formula: str) -> list[Expression]:
    """Return every subexpression of the formula's Python factors."""
    import formulaic

    factors = {factor.expr: factor for term in formulaic.Formula(formula) for factor in term.factors}
    texts = [text for text, factor in factors.items() if factor.eval_method.value == "python"]
    return [part for text in texts for part in parse_expression(text).walk()]


def list_switches(formula: str) -> list[Expression]:
    """Return piecewise-constant expressions that change wherever the design has a jump or a kink."""
    switches = []
    for part in list_subexpressions(formula):
        node = part.node
        degree = part.get_argument("degree", 3) if part.function == "bs" else None
        is_step_basis = degree is not None and ast.unparse(degree.node) == "0"
        if isinstance(node, ast.Compare) or part.function == "floor" or is_step_basis:
            switches.append(part)
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.FloorDiv | ast.Mod):
            quotient = ast.BinOp(left=node.left, op=ast.FloorDiv(), right=node.right)
            switches.append(Expression(node=quotient, aliases=part.aliases))
        elif isinstance(node, ast.Call) and part.function in ("abs", "clip", "maximum", "minimum"):
            for threshold in node.args[1:] or [ast.Constant(value=0)]:
                if node.args and ast.unparse(threshold) != "None":
                    comparison = ast.Compare(left=node.args[0], ops=[ast.Gt()], comparators=[threshold])
                    switches.append(Expression(node=comparison, aliases=part.aliases))
    return switches


class Factor(NamedTuple):
    """The first argument of a call to `C`, and the levels that the design has columns for."""

    argument: Expression
    levels: list[object]

    def check_levels(self, columns: Columns) -> None:
        """Raise `InputError` if the argument takes a value that is not a level."""
        values = pd.unique(np.ravel(self.argument.evaluate(columns))).tolist()
        if unknown := [format_label(value) for value in values if value not in self.levels]:
            levels = format_list(map(format_label, self.levels), 40)
            raise InputError(
                f"C({ast.unparse(self.argument.node)}) has no level {format_list(unknown)}. Its levels, from "
                f"`levels=` or else from the fitted rows, are {levels}."
            )


def learn_factor(call: Expression, columns: Columns) -> Factor:
    """Return the factor for a call to `C`."""
    argument = call.get_argument("data", 0)
    if argument is None:
        raise InputError("C() in a formula needs a column, as in C(stage).")
    declared = call.get_argument("levels", 2)
    if declared is None:
        values = pd.Series(np.ravel(argument.evaluate(columns)))
        return Factor(argument=argument, levels=values.drop_duplicates().sort_values().tolist())
    return Factor(argument=argument, levels=np.ravel(np.array(declared.evaluate(columns), object)).tolist())
