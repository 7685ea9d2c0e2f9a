"""Fitting a search into its minutes."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from fastdg.tuning.outlines import Outline
from fastdg.tuning.rules import Trial

ROWS_A_MINUTE, USUAL_WIDTH, FEWEST_ROWS = 20_000, 100, 8000  # that a fold trains on
TO_REPORT, TO_REPORT_A_ROW = 2.0, 2e-5  # seconds, to choose the winner, test it and write all the files


@dataclass
class Budget:
    minutes: float | None
    outline: Outline
    began: float  # as `time.time()` counts, and later by as much as the embedding took

    def most_rows(self) -> int | None:
        if self.minutes is None or self.outline.width < 2:
            return None
        most = max(FEWEST_ROWS, round(ROWS_A_MINUTE * self.minutes * min(1, USUAL_WIDTH / self.outline.width)))
        return most if most < self.outline.rows else None

    def deadline(self, finalists: Sequence[Trial]) -> float:
        """For the trials. It leaves time to train these on all the rows, but takes no more than half for that."""
        if self.minutes is None:
            return math.inf
        return self._end() - min(30 * self.minutes, sum(map(self._to_train, finalists)))

    def affordable(self, finalists: Sequence[Trial]) -> list[Trial]:
        """Of these, from the best, all that there is still time to train. The first always is."""
        left, kept = self._end() + 6 * (self.minutes or 0) - time.time(), list[Trial]()
        for trial in finalists:
            if not kept or self._to_train(trial) <= left:
                kept, left = [*kept, trial], left - self._to_train(trial)
        return kept

    def _end(self) -> float:
        return self.began + 60 * (self.minutes or math.inf) - TO_REPORT - TO_REPORT_A_ROW * self.outline.rows

    def _to_train(self, trial: Trial) -> float:
        folds = trial["folds"]
        if "trained_on" not in folds[0]:
            return float(statistics.fmean(fold["seconds"] for fold in folds))
        more = self.outline.rows / statistics.fmean(fold["trained_on"] for fold in folds)
        more = more if more < 2 else (2 * more) ** 0.5  # Many rows get larger batches, fewer epochs and all the cores.
        return 0.0 if trial["method"] == "linear" else float(more * statistics.fmean(fold["seconds"] for fold in folds))
