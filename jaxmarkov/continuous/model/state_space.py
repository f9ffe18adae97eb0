"""The states of a model, its transitions, and the states that each row's code is compatible with."""

import dataclasses
import functools

import numpy as np

from jaxmarkov.continuous.model.latent import LatentSpace, build_latent_space, build_transition_basis
from jaxmarkov.continuous.model.spec import ModelSpec
from jaxmarkov.data import Histories, format_option, sort_naturally
from jaxmarkov.data.histories import PANEL
from jaxmarkov.data.limits import MAX_STATES, check_limit
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.validation import Pair, format_transition, get_state_index


@dataclasses.dataclass(frozen=True)
class StateSpace:
    """States and transitions. A row's code is its state's index, or a later one if it is censored."""

    states: tuple[str, ...]
    transitions: tuple[Pair, ...]
    codes: tuple[str, ...]  # the states, then the censoring codes
    code_to_state_mask: np.ndarray  # [code, state]: the states that a code is compatible with
    # [true state, recorded state]: the possible pairs. None without misclassification.
    misclassification_mask: np.ndarray | None = None
    # [state]: the possible first true states. None where the first row is conditioned on.
    initial_mask: np.ndarray | None = None
    phases: dict[str, int] = dataclasses.field(default_factory=dict)
    stayers: tuple[str, ...] = ()

    @functools.cached_property
    def latent(self) -> LatentSpace:
        """The states and transitions of the generator, whose intensities the coefficients give."""
        return build_latent_space(self.states, self.transitions, self.phases, self.stayers)

    def find_latent_states(self, code: np.ndarray) -> np.ndarray:
        """Return the latent state that each `code` determines, or -1 where it allows several."""
        mask = self.code_to_state_mask[:, self.latent.state_indices]
        is_determined = (mask.sum(axis=1) == 1) & (np.arange(len(mask)) < len(self.states))
        return np.where(is_determined, mask.argmax(axis=1), -1)[code]

    def expand_phases(self) -> StateSpace:
        """Return the space that has each phase as a state, and no stayers."""
        states = self.latent.states[: len(self.latent.states) - self.latent.stayer_count]
        return StateSpace(
            states=states,
            transitions=self.latent.transitions,
            codes=states,
            code_to_state_mask=np.eye(len(states), dtype=bool),
        )

    @property
    def is_hidden(self) -> bool:
        """Whether a row may not show the true state, so that the first one has a distribution."""
        return self.initial_mask is not None

    @property
    def is_directly_observed(self) -> bool:
        """Whether a row that is not censored shows the state of the generator."""
        return not self.is_hidden and not self.latent.is_expanded

    @functools.cached_property
    def transition_basis(self) -> np.ndarray:
        """[transition, from-state, to-state]: 1 at each transition's entry."""
        return build_transition_basis(self.states, self.transitions)

    @property
    def absorbing(self) -> np.ndarray:
        """Whether each state is absorbing."""
        return self.transition_basis.sum(axis=(0, 2)) == 0

    def index(self, state: str) -> int:
        """Return the index of the label `state`."""
        return get_state_index(state, self.states)

    def expand_codes(self, code: np.ndarray, is_misclassifiable: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return a 0/1 matrix [expanded code, state] of possible true states, and each row's expanded code.

        The misclassifiable version of each code follows all of the exact ones.
        """
        state_mask = self.code_to_state_mask * 1.0
        if self.misclassification_mask is None:
            return state_mask, code
        state_mask = np.vstack([state_mask, state_mask @ self.misclassification_mask.T])
        return state_mask, code + len(self.codes) * is_misclassifiable

    def compute_possible_intervals(self, single_jump: bool) -> np.ndarray:
        """Return whether an interval of each kind can join two states, as [kind, from, to]."""
        jumps = self.transition_basis.sum(axis=0)
        reachable = adjacent = jumps + np.eye(len(jumps))
        for _ in range(0 if single_jump else len(jumps).bit_length()):
            reachable = np.minimum(reachable @ reachable, 1)
        return np.array([reachable, adjacent, adjacent if single_jump else reachable @ jumps]) > 0


def _list_observed_transitions(
    spec: ModelSpec, histories: Histories, states: tuple[str, ...]
) -> tuple[Pair, ...]:
    observed = {
        (histories.states[origin], histories.states[destination])
        for origin, destination in np.argwhere(histories.moves().to_numpy())
    }
    transitions = tuple(
        (origin, destination)
        for origin in states
        for destination in states
        if origin != destination and (origin, destination) in observed
    )
    if not transitions:
        raise InputError(
            f"No subject changes state, so there is nothing to estimate. Check that {spec.state!r} "
            f"holds the states and {spec.subject!r} the subjects."
        )
    return transitions


def _check_latent_states(space: StateSpace) -> None:
    for option, states in (("phases", space.phases), ("stayers", space.stayers)):
        for state in states:
            if space.absorbing[space.index(state)]:
                raise InputError(f"`{option}` lists {state}, which no transition leaves. Remove it.")
    labels = space.latent.states
    check_limit(len(labels), MAX_STATES, "latent states", "Use fewer `phases`.")
    if len(set(labels)) < len(labels):
        raise InputError(
            f"The latent states {format_list(labels)} include a label twice. Rename that state with `recode`."
        )


def _add_hidden_masks(space: StateSpace, spec: ModelSpec) -> StateSpace:
    misclassification_mask = np.eye(len(space.states), dtype=bool)
    for true_state, recorded_state in spec.misclassification:
        misclassification_mask[space.index(true_state), space.index(recorded_state)] = True
    initial_mask = ~space.absorbing | np.isin(space.states, list(spec.emissions))
    if spec.initial is not None:
        initial_mask[:] = False
        for state, probability in spec.initial.items():
            initial_mask[space.index(state)] = probability > 0
    return dataclasses.replace(
        space,
        misclassification_mask=misclassification_mask if spec.misclassification else None,
        initial_mask=initial_mask,
    )


def build_state_space(spec: ModelSpec, histories: Histories) -> StateSpace:
    """Return the model's states, and raise `InputError` for any other label in `histories`."""
    observed_states = [state for state in histories.states if state not in spec.state_sets]
    named_states = [state for pair in spec.transitions or () for state in pair]
    states = spec.states or sort_naturally(named_states or observed_states)
    if histories.has_declared_state_order and not spec.states:
        states = tuple(dict.fromkeys([*(state for state in observed_states if state in states), *states]))
    for state in observed_states:
        if state not in states:
            rows = histories.format_rows(histories.state == histories.states.index(state))
            raise InputError(
                f"{build_unknown_name_error('state', state, states)} The data hold it at {rows}. "
                f"Correct those rows, add it to `{'states' if spec.states else 'transitions'}`, "
                "or name it in `censored`."
            )
    transitions = spec.transitions or _list_observed_transitions(spec, histories, states)
    code_to_state_mask = np.eye(len(states) + len(spec.state_sets), len(states), dtype=bool)
    space = StateSpace(
        states=states,
        transitions=transitions,
        codes=(*states, *spec.state_sets),
        code_to_state_mask=code_to_state_mask,
        phases=spec.phases,
        stayers=spec.stayers,
    )
    for state in (*named_states, *spec.exact_entry):
        space.index(state)
    for code, members in enumerate(spec.state_sets.values(), len(states)):
        code_to_state_mask[code, [space.index(state) for state in members]] = True
    if spec.phases or spec.stayers:
        _check_latent_states(space)
    return _add_hidden_masks(space, spec) if spec.misclassification or spec.emissions else space


def check_transitions(
    space: StateSpace,
    histories: Histories,
    code: np.ndarray,
    kind: np.ndarray,
    is_misclassifiable: np.ndarray,
    single_jump: bool,
) -> None:
    """Raise `InputError` for intervals whose likelihood is zero at all rates."""
    code_count = len(space.codes)
    state_mask, code = space.expand_codes(code, is_misclassifiable)
    is_possible = state_mask @ space.compute_possible_intervals(single_jump) @ state_mask.T > 0
    is_invalid = np.append(False, ~is_possible[kind[1:], code[:-1], code[1:]]) & ~histories.first
    if not is_invalid.any():
        return
    rows = np.flatnonzero(is_invalid)
    pairs = np.unique(code[rows - 1] % code_count * code_count + code[rows] % code_count)
    transitions = format_list(
        format_transition((space.codes[pair // code_count], space.codes[pair % code_count])) for pair in pairs
    )
    is_reachable = state_mask @ space.compute_possible_intervals(single_jump=False)[PANEL] @ state_mask.T > 0
    if not is_reachable[code[rows - 1], code[rows]].all():
        cause = "that the model forbids"
        remedy = "correct the rows, or allow for errors with `misclassification`"
    else:
        cause = "that must be a single jump, between states that are not adjacent"
        alternative = (
            f"use {format_option('method', 'mle')}"
            if single_jump
            else "mark those rows as panel in `observation`"
        )
        remedy = f"add the missing rows, or {alternative}"
    raise InputError(
        f"The data hold a transition {cause}: {transitions}, at {histories.format_rows(is_invalid)}. "
        f"Add it to `transitions`, {remedy}."
    )
