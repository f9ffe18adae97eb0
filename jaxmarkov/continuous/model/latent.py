"""The latent states of a model: Coxian phases, and the absorbing copies that hold stayers."""

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jaxmarkov.validation import Pair


def build_transition_basis(states: tuple[Any, ...], transitions: tuple[Any, ...]) -> np.ndarray:
    """Return the array [transition, from, to] that is 1 at the entry of each of `transitions`."""
    basis = np.zeros((len(transitions), len(states), len(states)))
    for index, (origin, destination) in enumerate(transitions):
        basis[index, states.index(origin), states.index(destination)] = 1
    return basis


@dataclasses.dataclass(frozen=True)
class LatentSpace:
    """The states and transitions of the generator. Without phases or stayers they are the reported ones.

    Stayers come last among the states. The transitions start with those out of each first phase, in the
    order of the reported transitions.
    """

    states: tuple[str, ...]
    state_indices: np.ndarray  # [latent state]: its reported state
    transitions: tuple[Pair, ...]
    transition_indices: np.ndarray  # [latent transition]: its reported transition, or -1 for a progression
    stayer_count: int = 0

    @functools.cached_property
    def transition_basis(self) -> np.ndarray:
        """[latent transition, from, to]: 1 at each transition's entry."""
        return build_transition_basis(self.states, self.transitions)

    @functools.cached_property
    def membership(self) -> np.ndarray:
        """[latent state, state]: 1 at the reported state."""
        return np.eye(self.state_indices.max() + 1)[self.state_indices]

    @functools.cached_property
    def first_phases(self) -> np.ndarray:
        """[state]: the latent state that each entry leads to."""
        return self.membership.argmax(axis=0)

    @property
    def is_stayer(self) -> np.ndarray:
        """Whether each latent state holds stayers."""
        return np.arange(len(self.states)) >= len(self.states) - self.stayer_count

    @property
    def has_phases(self) -> bool:
        """Whether a state has several phases."""
        return bool((self.transition_indices < 0).any())

    @property
    def is_expanded(self) -> bool:
        """Whether a state has several latent states."""
        return len(self.states) > len(self.first_phases)


def build_latent_space(
    states: Sequence[str], transitions: Sequence[Pair], phases: Mapping[str, int], stayers: Collection[str]
) -> LatentSpace:
    """Return the latent space in which each state of `phases` has that many phases."""
    labels = {
        state: [f"{state}[{phase + 1}]" for phase in range(phases[state])] if state in phases else [state]
        for state in states
    }
    members = [(label, index) for index, state in enumerate(states) for label in labels[state]]
    members += [(f"{state}[stayer]", index) for index, state in enumerate(states) if state in stayers]
    exits = sorted(
        (phase > 0, index, phase)
        for index, (origin, _) in enumerate(transitions)
        for phase in range(len(labels[origin]))
    )
    pairs = [
        (labels[transitions[index][0]][phase], labels[transitions[index][1]][0]) for _, index, phase in exits
    ]
    progressions = [pair for state in states for pair in zip(labels[state], labels[state][1:], strict=False)]
    return LatentSpace(
        states=tuple(label for label, _ in members),
        state_indices=np.array([index for _, index in members]),
        transitions=(*pairs, *progressions),
        transition_indices=np.array([index for _, index, _ in exits] + [-1] * len(progressions)),
        stayer_count=len(stayers),
    )
