"""The keyword `assign`: covariate values, or step functions of time, that replace every subject's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.data import format_label
from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.validation import Label, parse_float

type Assignment = Mapping[str, Label | Mapping[float, Label]] | None

_MAX_PATH_STEPS = 1000


class CovariatePath(NamedTuple):
    """A covariate as a right-continuous step function of the elapsed time."""

    name: str
    times: np.ndarray  # increasing from 0
    values: np.ndarray

    def get_values(self, elapsed: np.ndarray) -> np.ndarray:
        """Return the covariate at the times `elapsed`."""
        return self.values[np.searchsorted(self.times, elapsed, side="right") - 1]


def _parse_value(name: str, value: object) -> object:
    if not np.isscalar(value):
        raise InputError(
            f"`assign` takes one value of {name}, or a path such as {{0: 1, 2: 0}}; got {value!r}. "
            "For several values, predict once for each."
        )
    return value


def _parse_path(bound: BoundModel, name: str, steps: Mapping[float, Label]) -> CovariatePath:
    if name == bound.spec.time or any(name == time_scale.column for time_scale in bound.time_scales):
        raise InputError(f"{name} is a time scale, so it cannot follow a path. Assign its starting value.")
    check_limit(len(steps), _MAX_PATH_STEPS, f"steps in the path of {name}", "Use longer steps.")
    values_by_time = {
        parse_float(time, f"A time in the path of {name}"): _parse_value(name, value)
        for time, value in steps.items()
    }
    times = sorted(values_by_time)
    if not times or times[0] != 0:
        raise InputError(
            f"The path of {name} maps elapsed times to values, and must start at time 0; got {dict(steps)}."
        )
    values = bound.terms.parse_values(name, [values_by_time[time] for time in times])
    return CovariatePath(name=name, times=np.array(times), values=values)


def _format_path(path: CovariatePath) -> str:
    first, *later = (
        f"{format_label(value)} from time {time:g}"
        for time, value in zip(path.times, path.values, strict=True)
    )
    if len(later) > 2:
        later = [f"in {len(later)} steps to {later[-1]}"]
    return ", then ".join([first, *later])


def parse_assignment(
    bound: BoundModel, assign: Assignment, variable_names: Sequence[str]
) -> tuple[dict[str, object], tuple[CovariatePath, ...], list[str]]:
    """Return the starting value of each assigned variable, the paths among them, and notices."""
    if assign is None:
        return {}, (), []
    if not isinstance(assign, Mapping):
        raise InputError(f'`assign` must map covariates to values, such as {{"treated": 1}}; got {assign!r}.')
    start_values: dict[str, object] = {}
    paths = []
    descriptions = []
    for name, value in assign.items():
        if name not in variable_names:
            raise build_unknown_name_error("covariate in `assign`", name, variable_names)
        if isinstance(value, Mapping):
            paths.append(_parse_path(bound, name, value))
            start_values[name] = paths[-1].values[0]
            descriptions.append(f"{name} = {_format_path(paths[-1])}")
        else:
            start_values[name] = _parse_value(name, value)
            descriptions.append(f"{name} = {format_label(value)}")
    return start_values, tuple(paths), [f"Assigned: {format_list(descriptions)}."] if assign else []
