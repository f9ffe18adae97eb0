"""The keywords `frailty` and `frailty_transitions`: who shares a random effect, and on which rates."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model.spec import ModelSpec
from jaxmarkov.continuous.model.state_space import StateSpace
from jaxmarkov.data import Histories, format_label
from jaxmarkov.data.subject_columns import encode_clusters, get_subject_values
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.validation import format_transition

# Each refinement doubles the quadrature nodes, from 11 to 161.
MAX_NODE_REFINEMENT = 4


class Frailty(NamedTuple):
    """One normal random effect b for each cluster, which is added to some log rates."""

    transition_mask: np.ndarray  # [latent transition]: 1 where b is added
    subject_clusters: np.ndarray  # [subject]: index into `labels`
    labels: np.ndarray  # [cluster], in order of first appearance
    refinement: int = 0

    @property
    def node_count(self) -> int:
        """The number of Gauss-Hermite nodes."""
        return 1 + (10 << self.refinement)


def _build_transition_mask(spec: ModelSpec, space: StateSpace) -> np.ndarray:
    """Return `Frailty.transition_mask`. By default it includes the progressions between phases."""
    if not spec.frailty_transitions:
        return np.ones(len(space.latent.transitions))
    for pair in spec.frailty_transitions:
        if pair not in space.transitions:
            names = list(map(format_transition, space.transitions))
            raise build_unknown_name_error(
                "transition in `frailty_transitions`", format_transition(pair), names
            )
    indices = [space.transitions.index(pair) for pair in spec.frailty_transitions]
    return 1.0 * np.isin(space.latent.transition_indices, indices)


def build_frailty(spec: ModelSpec, space: StateSpace, histories: Histories) -> Frailty | None:
    """Return the clusters of `histories`, or None if the model has no frailty."""
    if spec.frailty is None:
        return None
    subject_clusters = np.arange(len(histories.subjects))
    labels = histories.subjects
    if spec.frailty_column is not None:
        codes, values = pd.factorize(get_subject_values(histories, spec.frailty_column))
        if (codes < 0).any():
            raise InputError(
                f"The `frailty` column {spec.frailty!r} is missing at {histories.format_rows(codes < 0)}. "
                "Supply it."
            )
        subject_clusters = np.zeros(len(histories.subjects), int)
        subject_clusters[histories.subject] = codes
        labels = np.array([format_label(value) for value in values], object)
    return Frailty(
        transition_mask=_build_transition_mask(spec, space), subject_clusters=subject_clusters, labels=labels
    )


def _find_varying_rows(cluster: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Mask the rows whose value differs from that of another row of their `cluster`."""
    cluster_values = np.zeros(cluster.max() + 1, values.dtype)
    cluster_values[cluster] = values
    return cluster_values[cluster] != values


def check_clusters(
    spec: ModelSpec, frailty: Frailty, histories: Histories, sampling_weight: np.ndarray | None
) -> None:
    """Raise `InputError` unless the clusters can be the independent units of the likelihood."""
    cluster = frailty.subject_clusters[histories.subject]
    if len(frailty.labels) < 2:
        raise InputError(
            f"frailty={spec.frailty!r} gives only one cluster, so its variance cannot be estimated. "
            "Name another column, or omit `frailty`."
        )
    if spec.cluster is not None:
        is_split = _find_varying_rows(cluster, encode_clusters(histories, spec.cluster))
        if is_split.any():
            raise InputError(
                f"`cluster` separates subjects who share a frailty, as at {histories.format_rows(is_split)}. "
                f"Name a column that is constant within {spec.frailty!r}, or use robust=True."
            )
    if sampling_weight is not None and (is_varying := _find_varying_rows(cluster, sampling_weight)).any():
        raise InputError(
            f"With frailty={spec.frailty!r}, a sampling weight applies to a whole cluster, but it varies "
            f"within one at {histories.format_rows(is_varying)}. Give one weight for each cluster, or "
            f"replace `frailty` with cluster={spec.frailty!r}. If each weight counts identical subjects, "
            'set weight_type="frequency".'
        )
