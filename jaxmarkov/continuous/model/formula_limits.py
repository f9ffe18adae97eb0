"""Size checks on a formula that run before its terms are expanded or its design is allocated."""

import ast
import math
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmarkov.continuous.model.expressions import Columns, Expression, learn_factor, parse_expression
from jaxmarkov.data.limits import MAX_DESIGN_CELLS, MAX_PARAMETERS, check_limit
from jaxmarkov.errors import InputError

if TYPE_CHECKING:
    from formulaic.parser.types import Factor

_MAX_TERM_PRODUCTS = 100_000  # that formulaic enumerates for one `**`
_MAX_POWER = 20
_MAX_CONSTANT_EXPONENT = 308
_REMEDY = "Use fewer interactions, factor levels or spline degrees of freedom."


def _bound_term_count(node: Any) -> int:
    """Return an upper bound on the number of terms that a node of formulaic's syntax tree expands to."""
    if not hasattr(node, "operator"):
        return 1
    counts = [_bound_term_count(child) for child in node.args]
    symbol = node.operator.symbol
    if symbol in ("**", "^"):
        power = int(str(node.args[1])) if str(node.args[1]).isdecimal() else 1
        check_limit(power, _MAX_POWER, "factors in a formula's power", _REMEDY)
        check_limit(counts[0] ** power, _MAX_TERM_PRODUCTS, "products in a formula's power", _REMEDY)
        count = sum(math.comb(counts[0], order) for order in range(1, power + 1))
    elif symbol == "*":
        count = sum(counts) + math.prod(counts)
    else:
        count = math.prod(counts) if symbol == ":" else sum(counts)
    check_limit(count, 2 * MAX_PARAMETERS, "terms in the formula", _REMEDY)
    return count


def check_term_count(formula: str) -> None:
    """Raise `InputError` for a formula that expands to too many terms."""
    from formulaic.parser import DefaultFormulaParser

    _bound_term_count(DefaultFormulaParser().get_ast(formula))


def check_constant_operation(node: ast.BinOp) -> None:
    """Raise `InputError` for arithmetic whose result has no size limit, such as 9**9**9."""
    operands = (node.left, node.right)
    is_constant = not any(isinstance(part, ast.Name) for part in ast.walk(node))
    has_sequence = any(
        isinstance(operand, ast.List | ast.Tuple) or isinstance(getattr(operand, "value", 0), str | bytes)
        for operand in operands
    )
    if has_sequence or isinstance(node.op, ast.LShift):
        raise InputError(f"A formula cannot hold {ast.unparse(node)!r}. Write out its value.")
    if is_constant and isinstance(node.op, ast.Pow):
        base, exponent = (abs(Expression(node=operand, aliases={}).evaluate({})) for operand in operands)
        if base > 1 and exponent > _MAX_CONSTANT_EXPONENT / math.log10(base):
            raise InputError(f"{ast.unparse(node)} in the formula is too large for a floating-point number.")


def _count_basis_columns(call: Expression, columns: Columns) -> int:
    """Return the approximate width of a spline or polynomial basis, and 1 for any other expression."""
    positions = {
        "bs": {"df": 1, "knots": 2, "degree": 3},
        "poly": {"degree": 1},
        "s": {"df": 1},
        **{name: {"df": 1, "knots": 2} for name in ("cr", "cs", "cc")},
    }
    width = 1
    for name, position in positions.get(call.function, {}).items():
        argument = call.get_argument(name, position)
        value = None if argument is None else argument.evaluate(columns)
        if np.ndim(value):
            width = max(width, np.size(value))
        elif isinstance(value, int | np.integer | float) and 0 < value < math.inf:
            width = max(width, int(value))
    check_limit(width, MAX_PARAMETERS, f"columns in {ast.unparse(call.node)[:60]}", _REMEDY)
    return width


def _measure_factor(factor: Factor, columns: Columns, levels: Mapping[str, Sized]) -> tuple[int, bool]:
    """Return a factor's number of columns or levels, and whether it is categorical."""
    if factor.eval_method.value != "python":
        return (len(levels[factor.expr]), True) if factor.expr in levels else (1, False)
    expression = parse_expression(factor.expr)
    width = math.prod(_count_basis_columns(part, columns) for part in expression.walk())
    if expression.function == "C" and width == 1:
        return len(learn_factor(expression, columns).levels), True
    return width, False


def check_design_size(formula: str, columns: Columns, levels: Mapping[str, Sized]) -> None:
    """Raise `InputError` for a formula whose design would have too many columns or cells."""
    import formulaic

    terms = [frozenset(term.factors) for term in formulaic.Formula(formula) if str(term) != "1"]
    margins = {frozenset(), *terms}
    sizes = {factor: _measure_factor(factor, columns, levels) for factor in frozenset().union(*terms)}
    # A categorical factor loses its reference level if the term without it is in the formula.
    column_count = sum(
        math.prod(sizes[factor][0] - (sizes[factor][1] and term - {factor} in margins) for factor in term)
        for term in terms
    )
    row_count = max(map(len, columns.values()), default=0)
    check_limit(column_count, MAX_PARAMETERS, "design columns in the formula", _REMEDY)
    check_limit(column_count * row_count, MAX_DESIGN_CELLS, "design cells (rows x columns)", _REMEDY)
