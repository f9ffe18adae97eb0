"""Parsers of the keywords `emissions` and `phases`."""

from collections.abc import Mapping

from jaxmarkov.continuous.model.families import BUILTIN_FAMILIES, Family
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.validation import format_label, parse_integer, validate_choice

type Emissions = dict[str, dict[str, str | Family]]  # by state, then by outcome column

_MAX_PHASES = 10


def _check_outcome(outcome: str, families: list[str | Family]) -> None:
    is_discrete = {BUILTIN_FAMILIES[name].support.is_discrete for name in families if isinstance(name, str)}
    if len(is_discrete) > 1:
        raise InputError(
            f"`emissions` gives {outcome!r} both discrete and continuous families, whose densities are not "
            "comparable. Use families of one kind."
        )


def parse_emissions(value: object) -> Emissions:
    """Return the family of each outcome in each state."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(
        isinstance(item, Mapping) and item for item in value.values()
    ):
        raise InputError(
            '`emissions` must map each state to its outcomes and their families, such as {"1": {"fev": '
            f'"normal"}}, "2": {{"fev": "normal"}}}}, not {value!r}.'
        )
    emissions: Emissions = {
        format_label(state): {
            str(outcome): family
            if isinstance(family, Family)
            else validate_choice(family, "family", BUILTIN_FAMILIES)
            for outcome, family in families.items()
        }
        for state, families in value.items()
    }
    for outcome in dict.fromkeys(outcome for families in emissions.values() for outcome in families):
        if lacking := [state for state, families in emissions.items() if outcome not in families]:
            raise InputError(
                f"`emissions` has no family for {outcome!r} in the state {format_list(lacking)}. Give every "
                "listed state the same outcomes, so that their densities are comparable."
            )
        _check_outcome(outcome, [families[outcome] for families in emissions.values()])
    custom = [
        item for families in emissions.values() for item in families.values() if isinstance(item, Family)
    ]
    if len({family.name for family in custom}) < len(set(custom)):
        raise InputError("Two different families in `emissions` have the same `name`. Rename one.")
    return emissions


def parse_phases(value: object) -> dict[str, int]:
    """Return the number of phases of each state that has several."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise InputError(f'`phases` must map states to numbers of phases, such as {{"2": 2}}, not {value!r}.')
    counts = {format_label(state): parse_integer(value[state], f"`phases` for {state}", 1) for state in value}
    if max(counts.values(), default=0) > _MAX_PHASES:
        raise InputError(f"`phases` allows at most {_MAX_PHASES} for a state; got {counts}. Start with 2.")
    return {state: count for state, count in counts.items() if count > 1}
