"""An average over many starting times on the forward clock, by Gaussian quadrature over a few.

A prediction is analytic in its start, and each scenario needs its own solution of the forward equation.
"""

import numpy as np
import pandas as pd

from jaxmarkov.continuous.prediction.quantities import Prediction

# Within a bin, a log cumulative hazard varies by at most this. The quadrature's error is then about 1e-6.
_BIN_WIDTH = 2.0
_NODE_COUNT = 6


def _build_gauss_rule(points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes and the weights of the Gaussian rule for the distribution `weights` on `points`."""
    if len(points) <= _NODE_COUNT:
        return points, weights / weights.sum()
    standardized = (points - points.mean()) / np.ptp(points)
    basis = np.linalg.qr(np.sqrt(weights)[:, None] * np.vander(standardized, _NODE_COUNT, increasing=True))[0]
    nodes, vectors = np.linalg.eigh(basis.T * points @ basis)
    return nodes.clip(points.min(), points.max()), vectors[0] ** 2


def pool_starts(prediction: Prediction, coefficients: np.ndarray) -> Prediction:
    """Return an equivalent `prediction` with fewer scenarios, if it averages over many starts."""
    bound, scenarios, _, row_weights = prediction
    hazards = bound.hazards
    if hazards is None or hazards.is_reset or bound.time_scales or scenarios.weight is None:
        return prediction
    (starts,) = scenarios.time_scale_values
    shapes = bound.get_shapes(coefficients)
    is_weibull = hazards.is_latent_weibull
    table = pd.DataFrame(dict(enumerate((scenarios.values or {}).values())), range(len(starts)))
    table["slope bin"] = (starts - starts.min()) * np.abs(shapes[~is_weibull]).max(initial=0) // _BIN_WIDTH
    if is_weibull.any():  # a bin must also be short beside its distance from the singularity at 0
        power = max(np.exp(shapes[is_weibull].max()), 2.0)
        table["power bin"] = power * np.log(starts.clip(1e-300)) // _BIN_WIDTH
    groups = table.groupby(list(table), sort=False).indices.values()
    if len(groups) > len(starts) / _NODE_COUNT:
        return prediction
    # By (representative scenario, start), so that states with the same rule share their scenarios.
    pooled: dict[tuple[int, float], np.ndarray] = {}
    for indices in groups:
        for state, weights in enumerate(row_weights[indices].sum(axis=1).T):
            if not weights.any():
                continue
            total = row_weights[indices, :, state].sum(axis=0)
            rule = _build_gauss_rule(starts[indices][weights > 0], weights[weights > 0])
            for node, weight in zip(*rule, strict=True):
                pooled.setdefault((indices[0], node), np.zeros(row_weights.shape[1:]))[:, state] += (
                    weight * total
                )
    representatives, nodes = map(np.array, zip(*pooled, strict=True))
    return prediction._replace(
        scenarios=scenarios.take(representatives)._replace(time_scale_values=nodes[None]),
        row_weights=np.array(list(pooled.values())),
    )
