"""Pure JAX functions of one replicate, in float64, for use under `jit`, `vmap` and `grad`."""

from jaxmarkov.core import derived, estimators, partition, repairs
from jaxmarkov.core.counts import count_pairs, count_transitions, row_proportions
from jaxmarkov.core.fit import Fitted, Rows, fit_intensities, log_likelihood, plain_model
from jaxmarkov.core.likelihoods.tiles import Kind
from jaxmarkov.core.linalg.exponential import transition_matrix
from jaxmarkov.core.linalg.series import FULL, LADDER, Series
from jaxmarkov.core.roots import Root, matrix_log, matrix_root
from jaxmarkov.core.sampling.chains import draw_states, simulate_chain
from jaxmarkov.core.sampling.keys import make_key
from jaxmarkov.core.sampling.paths import simulate_paths, states_at
from jaxmarkov.core.status import Status

__all__ = [
    "FULL",
    "LADDER",
    "Fitted",
    "Kind",
    "Root",
    "Rows",
    "Series",
    "Status",
    "count_pairs",
    "count_transitions",
    "derived",
    "draw_states",
    "estimators",
    "fit_intensities",
    "log_likelihood",
    "make_key",
    "matrix_log",
    "matrix_root",
    "partition",
    "plain_model",
    "repairs",
    "row_proportions",
    "simulate_chain",
    "simulate_paths",
    "states_at",
    "transition_matrix",
]
