"""Plots of models and data. Each draws on `ax`, or on a new figure, and returns the axes."""

from jaxmarkov.report.plots.arms import state_occupancy, survival
from jaxmarkov.report.plots.curves import occupancy, prevalence, transition_probabilities
from jaxmarkov.report.plots.diagram import state_diagram
from jaxmarkov.report.plots.economics import acceptability_curves, cost_effectiveness_plane
from jaxmarkov.report.plots.nonparametric import aalen_johansen
from jaxmarkov.report.plots.partition import crude_rates, method_gap
from jaxmarkov.report.plots.subjects import histories
from jaxmarkov.report.plots.values import hazard_ratios, heatmap

__all__ = [
    "aalen_johansen",
    "acceptability_curves",
    "cost_effectiveness_plane",
    "crude_rates",
    "hazard_ratios",
    "heatmap",
    "histories",
    "method_gap",
    "occupancy",
    "prevalence",
    "state_diagram",
    "state_occupancy",
    "survival",
    "transition_probabilities",
]
