"""The result of a user's function that returns estimands by name, arranged as the study's elements."""

import dataclasses
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmarkov.core.precision import Values
from jaxmarkov.core.status import Status
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.study.estimators.protocol import Estimates
from jaxmarkov.validation import format_transition

PARTS = ("estimate", "se", "lower", "upper")


class NamedEstimand(NamedTuple):
    """An estimand's name and elements."""

    name: str
    labels: list[str]
    matrix_indices: np.ndarray | None  # [2, element], if the elements are entries of a square matrix
    state_count: int


def _convert_containers(value: Any) -> Any:
    """Return named tuples and pandas objects as dicts. With an integer index, the latter are arrays.

    A DataFrame holds either `PARTS` in its columns, or a matrix [from-state, to-state].
    """
    if hasattr(value, "_asdict"):
        return value._asdict()
    if not (hasattr(value, "to_dict") and hasattr(value, "index")):
        return value
    if value.ndim == 2 and "estimate" in value:
        return {name: value[name] for name in PARTS if name in value}
    if value.index.dtype.kind == "i":
        return value.to_numpy()
    if value.ndim == 1:
        return value.to_dict()
    return {format_transition(pair): entry for pair, entry in value.stack().items()}


@dataclasses.dataclass(frozen=True, eq=False)
class ResultReader:
    """Reads one replicate's result. Elements that it omits are not estimated."""

    estimator_name: str
    estimands: list[NamedEstimand]

    def _build_error(self, message: str) -> InputError:
        return InputError(f"The estimator {self.estimator_name!r} {message}.")

    def _convert_numbers(self, value: Any, name: str, xp: ModuleType) -> Values:
        try:
            array = xp.asarray(value)
        except TypeError, ValueError:
            array = None
        if array is None or array.dtype.kind not in "biuf":
            raise self._build_error(f"must return real numbers for {name!r}, not {value!r:.60}")
        return array.astype(float)

    def _arrange_values(
        self, value: Any, estimand: NamedEstimand, xp: ModuleType
    ) -> tuple[Values, np.ndarray]:
        """Return `value` by element, with NaN for omitted ones, and the mask of the others."""
        name, labels, matrix_indices, state_count = estimand
        value = _convert_containers(value)
        is_returned = np.ones(len(labels), bool)
        if isinstance(value, Mapping):
            is_returned = np.array([label in value for label in labels])
            if not is_returned.any():
                raise self._build_error(
                    f"returns no element of {name!r}. Its elements are: {format_list(labels)}"
                )
            value = [value.get(label, np.nan) for label in labels]
        array = self._convert_numbers(value, name, xp)
        if matrix_indices is not None and array.shape == (state_count, state_count):
            array = array[*matrix_indices]
        if array.size != len(labels):
            raise self._build_error(
                f"returns {array.size} values for {name!r}, whose elements are: {format_list(labels)}"
            )
        return array.ravel(), is_returned

    def _split_parts(self, value: Any, name: str) -> dict[str, Any]:
        value = _convert_containers(value)
        if not (isinstance(value, Mapping) and "estimate" in value):
            return {"estimate": value}
        for key in value:
            if key not in PARTS:
                raise build_unknown_name_error(f"key in the result of {self.estimator_name!r}:", key, PARTS)
        parts = {key: part for key, part in value.items() if part is not None}
        if ("lower" in parts) != ("upper" in parts):
            raise self._build_error(f"must return `lower` and `upper` together for {name!r}")
        return parts

    def _index_by_name(self, result: Any) -> tuple[dict[str, Any], Any]:
        """Return the values by estimand, and the status. A study's only estimand needs no name."""
        names = [estimand.name for estimand in self.estimands]
        result = _convert_containers(result)
        status = Status.OK.value
        if isinstance(result, Mapping):
            result = dict(result)
            status = result.pop("status", status)
            if result.keys() & set(names):
                return result, status
        is_unnamed = not isinstance(result, dict) or result.keys() & {"estimate", *self.estimands[0].labels}
        if len(names) == 1 and is_unnamed:
            return {names[0]: result}, status
        returned = format_list(map(str, result)) if isinstance(result, dict) else "no names"
        raise self._build_error(
            f"must return a dict with some of the study's `estimands`: {format_list(names)}. It returns "
            f"{returned or 'nothing'}. Give a new estimand's true value in `true_values`"
        )

    def read_result(self, result: Any, xp: ModuleType) -> tuple[Estimates, np.ndarray]:
        """Return the estimates [element] as arrays of `xp`, and the mask of the returned elements."""
        by_name, status = self._index_by_name(result)
        status = xp.asarray(status)
        if status.shape or status.dtype.kind not in "iu":
            raise self._build_error("must return one integer as its `status`: a jaxmarkov.core.status.Status")
        columns: dict[str, list[Values]] = {part: [] for part in PARTS}
        masks = []
        returned_parts: set[str] = set()
        for estimand in self.estimands:
            parts = (
                self._split_parts(by_name[estimand.name], estimand.name) if estimand.name in by_name else {}
            )
            returned_parts |= parts.keys()
            arranged = {part: self._arrange_values(value, estimand, xp) for part, value in parts.items()}
            omitted = np.full(len(estimand.labels), np.nan), np.zeros(len(estimand.labels), bool)
            masks.append(arranged.get("estimate", omitted)[1])
            for part, column in columns.items():
                column.append(arranged.get(part, omitted)[0])
        fields = {part: xp.concatenate(columns[part]) for part in returned_parts | {"estimate"}}
        is_returned = np.concatenate(masks)
        is_invalid = (status == Status.OK.value) & (is_returned & ~xp.isfinite(fields["estimate"])).any()
        status = xp.where(is_invalid, Status.NOT_FINITE.value, status).astype(np.int32)
        return Estimates(status=status, **fields), is_returned


@dataclasses.dataclass(frozen=True, eq=False)
class NamedFunction:
    """A user's JAX function, with its named result converted to `Estimates`."""

    function: Callable[..., object]
    reader: ResultReader

    def __call__(self, *arguments: object) -> Estimates:
        """Call the user's function."""
        return self.reader.read_result(self.function(*arguments), jnp)[0]
