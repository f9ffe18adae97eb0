"""A study that is checked and ready to run: its cells, with their estimators and estimands."""

import dataclasses
import math

import numpy as np

from jaxmarkov.data.limits import check_limit
from jaxmarkov.study.design import MAX_ARRAY_SIZE, Cell, check_paths
from jaxmarkov.study.estimands import Form, Targets
from jaxmarkov.study.estimators.analysis import check_coefficient_count, prepare_analysis
from jaxmarkov.study.estimators.request import Analysis, AnalysisRequest, FunctionCache, get_result_form
from jaxmarkov.study.execution import fingerprints
from jaxmarkov.study.execution.blocks import Job
from jaxmarkov.study.execution.checkpoints import REVISION_KEY
from jaxmarkov.study.sampling.sampler import Sampler
from jaxmarkov.study.sampling.truths import Truth
from jaxmarkov.study.specs import FITS, Estimator
from jaxmarkov.study.targets import build_targets, find_estimated_elements, has_predictions

MAX_ESTIMATORS = 100
MAX_TABLE_ROWS = 20_000_000
# Increase this whenever the results of the likelihood estimators change by more than rounding.
_LIKELIHOOD_REVISION = 2


def _split_truths_by_initial(cells: list[Cell]) -> list[Cell]:
    """Return cells that share a truth only if they share `initial`, on which true predictions depend."""
    copies: dict[tuple[Truth, bytes], Truth] = {}
    for cell in cells:
        copies.setdefault((cell.truth, cell.initial.tobytes()), dataclasses.replace(cell.truth))
    return [dataclasses.replace(cell, truth=copies[cell.truth, cell.initial.tobytes()]) for cell in cells]


def _require_paths(cells: list[Cell]) -> list[Cell]:
    """Return `cells`, simulated subject by subject."""
    for cell in cells:
        check_paths(cell)
    return [dataclasses.replace(cell, is_pathwise=True) for cell in cells]


def _find_estimated_elements(targets: Targets, truth: Truth, analysis: Analysis) -> np.ndarray:
    if analysis.returned_elements is not None:
        return np.asarray(analysis.returned_elements & ~np.isnan(targets.true))
    is_fitted = analysis.model.find_fitted_coefficients(truth)
    return np.asarray(find_estimated_elements(targets, truth, is_fitted) & ~targets.is_stated)


class Plan:
    """Everything that determines a study's results, except the number of replicates."""

    def __init__(
        self, cells: list[Cell], specs: dict[str, Estimator], estimands: object, seed: int, level: float
    ) -> None:
        remedy = "Split them over several studies with one `seed`."
        check_limit(len(specs), MAX_ESTIMATORS, "estimators", remedy)
        entry_count = sum(len(cell.initial) ** 2 * len(cell.truth.design) for cell in cells)
        check_limit(
            entry_count * math.comb(len(specs) + 1, 2),
            MAX_TABLE_ROWS,
            "possible result rows (cells x model entries x estimators and their pairs)",
            "Split the design over several studies with one `seed`.",
        )
        if any(callable(spec.method) and spec.takes == "records" for spec in specs.values()):
            cells = _require_paths(cells)
        self.cells = _split_truths_by_initial(cells) if has_predictions(estimands) else cells
        self.names = list(specs)
        self.seed = seed
        self.level = level
        self.targets: dict[Truth, Targets] = {}
        self._forms: dict[Truth, list[Form]] = {}
        for cell in self.cells:
            if cell.truth not in self.targets:
                for name, spec in specs.items():
                    check_coefficient_count(name, spec, cell.truth)
                forms = {name: get_result_form(spec, cell.truth) for name, spec in specs.items()}
                self.targets[cell.truth] = build_targets(estimands, cell.truth, cell.initial, forms)
                self._forms[cell.truth] = list(forms.values())
        function_cache = FunctionCache()
        self._requests = [
            [
                AnalysisRequest(
                    name=name,
                    spec=spec,
                    cell=cell,
                    targets=self.targets[cell.truth],
                    level=level,
                    function_cache=function_cache,
                )
                for name, spec in specs.items()
            ]
            for cell in self.cells
        ]
        self.analyses = [list(map(prepare_analysis, requests)) for requests in self._requests]
        analyses_by_truth = {cell.truth: row for cell, row in zip(self.cells, self.analyses, strict=True)}
        self.is_estimated = {
            truth: np.array(
                [_find_estimated_elements(targets, truth, analysis) for analysis in analyses_by_truth[truth]]
            )
            for truth, targets in self.targets.items()
        }

    def check_size(self, replicates: int, block_size: int | None, is_in_memory: bool) -> None:
        """Refuse a run whose blocks, or whose per-replicate table if it `is_in_memory`, are too large."""
        sizes = [self.is_estimated[cell.truth].size for cell in self.cells]
        if block_size is not None:
            count = min(block_size, replicates) * max(sizes)
            check_limit(count, MAX_ARRAY_SIZE // 4, "estimates in one block", "Lower `block_size`.")
        if is_in_memory:
            remedy = "Give `per_replicate` the path of a Parquet file."
            check_limit(replicates * sum(sizes), MAX_ARRAY_SIZE, "estimates to keep in memory", remedy)

    @property
    def levels(self) -> dict[str, list[object]]:
        """The columns that identify the cells in every table."""
        labels = {name: [cell.labels[name] for cell in self.cells] for name in self.cells[0].labels}
        return {"cell": list(range(len(self.cells))), **labels}

    def build_job(self, index: int, has_details: bool = False) -> Job:
        """Return the work for the cell at `index`."""
        cell = self.cells[index]
        return Job(
            sampler=Sampler(cell, self.seed),
            analyses=self.analyses[index],
            forms=self._forms[cell.truth],
            targets=self.targets[cell.truth],
            is_estimated=self.is_estimated[cell.truth],
            level=self.level,
            has_details=has_details,
        )

    def describe(self) -> dict[str, object]:
        """Return what distinguishes this study's checkpoints from another's."""
        analyses = [
            list(map(fingerprints.describe_analysis, requests, row, strict=True))
            for requests, row in zip(self._requests, self.analyses, strict=True)
        ]
        masks = [mask for mask in self.is_estimated.values() if not mask.all()]
        estimands = [*map(fingerprints.describe_targets, self.targets.values()), *masks]
        description: dict[str, object] = {
            "seed": self.seed,
            "level": self.level,
            "truth": fingerprints.compute_digest(list(map(fingerprints.describe_truth, self.targets))),
            "factors": fingerprints.compute_digest([cell.digest for cell in self.cells]),
            "estimators": [*self.names, fingerprints.compute_digest(analyses)],
            "estimands": fingerprints.compute_digest(estimands),
        }
        if any(request.method in (*FITS, "mle_discrete") for row in self._requests for request in row):
            description[REVISION_KEY] = _LIKELIHOOD_REVISION
        return description
