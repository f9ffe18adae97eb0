"""The well-scaled parameters θ that the optimiser uses.

θ holds the coordinates, in an orthonormal basis of the subspace that the constraints leave free, of the
coefficients of centred and decorrelated designs. It is therefore invariant to the scale of a covariate.
"""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxmarkov.continuous.model.hazards import ShapeWhitening
from jaxmarkov.continuous.model.parameter_index import ParameterIndex


def whiten_design(design: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a design Z with uncorrelated columns of order 1, and the triangular W with `design` = Wᵀ Z.

    A column that is collinear with earlier ones becomes zero, so that its coefficients are unidentified.
    """
    whitened = design.copy()
    factor = np.eye(len(design))
    proportions = weight / weight.sum()
    squared_norms = np.ones(len(design))
    for column in range(1, len(design)):
        values = whitened[column]
        magnitude = np.abs(design[column]).max()
        for _ in range(2):  # the second pass removes the rounding error of the first
            loadings = whitened[:column] @ (proportions * values) / squared_norms[:column]
            values -= loadings @ whitened[:column]
            factor[:column, column] += loadings
        deviation = np.sqrt(proportions @ values**2)
        max_residual = np.abs(values).max()
        if max_residual <= 1e-13 * magnitude + 1e-9 * np.ptp(design[column]):
            values[:] = 0
            factor[column, column] = np.ptp(design[column]) or magnitude or 1
        else:
            # A rare level would otherwise be so large that one step takes its rates out of range.
            factor[column, column] = max(deviation, max_residual / 3)
            values /= factor[column, column]
            squared_norms[column] = (deviation / factor[column, column]) ** 2
    return whitened, factor


def _whiten_coefficients(
    parameter_index: ParameterIndex,
    whitening_factors: Mapping[str, np.ndarray],
    shape_whitening: ShapeWhitening | None,
    coefficients: np.ndarray,
) -> np.ndarray:
    """Convert `coefficients` [..., coefficient] to those of the whitened designs."""
    whitened = {
        name: whitening_factors[name] @ values
        for name, values in parameter_index.split_coefficients(coefficients).items()
    }
    if shape_whitening is not None:
        whitened["intensity"][..., :1, :] += whitened["hazard"] @ shape_whitening.loadings
        whitened["hazard"] *= shape_whitening.scales
    return np.concatenate([values.reshape(*coefficients.shape[:-1], -1) for values in whitened.values()], -1)


@dataclasses.dataclass(frozen=True)
class ParameterTransform:
    """The maps from θ to the user's coefficients and to the coefficients of the whitened designs."""

    parameter_index: ParameterIndex
    whitening_factors: dict[str, np.ndarray]  # by predictor: W of `whiten_design`
    origin: np.ndarray  # the user's coefficients are origin + jacobian @ θ
    jacobian: np.ndarray
    offset: np.ndarray  # the whitened coefficients are offset + basis @ θ
    basis: np.ndarray
    shape_whitening: ShapeWhitening | None = None

    def compute_coefficients(self, parameters: np.ndarray) -> np.ndarray:
        """Return the user's coefficients for θ [..., parameter]."""
        return self.origin + parameters @ self.jacobian.T

    def project_coefficients(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the θ whose predictors are nearest to the user's `coefficients` [..., coefficient]."""
        index = self.parameter_index
        filled = index.fill_copies(coefficients)
        return _whiten_coefficients(index, self.whitening_factors, self.shape_whitening, filled) @ self.basis

    def whiten_design(self, design: np.ndarray, predictor: str = "intensity") -> np.ndarray:
        """Apply the whitening of `predictor` to another `design` [column, pattern]."""
        factor = self.whitening_factors[predictor]
        whitened = design.copy()
        whitened[0] /= factor[0, 0]
        for column in range(1, len(whitened)):
            whitened[column] -= factor[:column, column] @ whitened[:column]
            whitened[column] /= factor[column, column]
        return whitened


def build_parameter_transform(
    parameter_index: ParameterIndex,
    whitening_factors: Mapping[str, np.ndarray],
    shape_whitening: ShapeWhitening | None = None,
) -> ParameterTransform:
    """Return the transform. A predictor that is not in `whitening_factors` is not whitened."""
    factors = {
        name: whitening_factors.get(name, np.eye(column_count))
        for name, (column_count, _) in parameter_index.predictor_shapes.items()
    }
    fixed_values = parameter_index.fill_copies(parameter_index.fixed_values)
    is_free = parameter_index.free_indices >= 0
    ties = np.zeros((len(fixed_values), parameter_index.free_count))
    ties[parameter_index.coefficient_indices[is_free], parameter_index.free_indices[is_free]] = 1
    ties = parameter_index.fill_copies(ties.T).T
    whitened = _whiten_coefficients(
        parameter_index, factors, shape_whitening, np.vstack([fixed_values, ties.T])
    )
    basis, triangular_factor = np.linalg.qr(whitened[1:].T)
    basis[np.abs(basis) < 1e-14] = 0
    jacobian = ties @ np.linalg.inv(triangular_factor)
    shift = basis.T @ whitened[0]
    origin = fixed_values - jacobian @ shift
    offset = whitened[0] - basis @ shift
    if not parameter_index.free_count:  # one θ with no effect avoids a special case in the optimiser
        jacobian = basis = np.zeros((len(origin), 1))
    return ParameterTransform(
        parameter_index=parameter_index,
        whitening_factors=factors,
        origin=origin,
        jacobian=jacobian,
        offset=offset,
        basis=basis,
        shape_whitening=shape_whitening,
    )
