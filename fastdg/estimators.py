"""`search` behind scikit-learn's interface."""

import os
import tempfile
import warnings
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_consistent_length, check_is_fitted, column_or_1d, validate_data
from typing_extensions import Self

from fastdg._shared._errors import InputError, InputWarning
from fastdg.experiment import Experiment
from fastdg.outputs import BEST, MODEL, RECORD, ROLES, OutputFolder, json_line
from fastdg.predicting import Predictor
from fastdg.reading.cells import as_text
from fastdg.reading.names import ONE_DOMAIN
from fastdg.reading.table import key_of
from fastdg.reading.table_files import as_pandas, is_frame
from fastdg.tuning import search


class _Searching(BaseEstimator):
    __metadata_request__fit = {"groups": True}  # noqa: RUF012
    _objective: str
    id_column: str | int | None = None  # A pickle may lack it.

    def __init__(
        self,
        minutes: float | None = 3,
        trials: int | None = None,
        seed: int = 0,
        *,
        learners: Sequence[str] | None = None,
        jobs: int | None = 1,
        id_column: str | int | None = None,
    ) -> None:
        self.minutes, self.trials, self.seed, self.learners, self.jobs = minutes, trials, seed, learners, jobs
        self.id_column = id_column

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """`groups` has each row's domain."""
        frame = self._frame(X, reset=True, y=y)
        y = self._targets(column_or_1d(check_array(y, dtype=None, ensure_2d=False, input_name="y"), warn=True))
        check_consistent_length(frame, y, groups)
        if groups is None:
            warnings.warn("fit got no groups, so the model is chosen on a random split of one domain", stacklevel=2)
        roles = {"label": y, "domain": ONE_DOMAIN if groups is None else column_or_1d(groups)}
        taken = set(map(key_of, frame.columns))
        # A feature with one of these headers would otherwise be given that role.
        roles |= {role: value for role, value in (("split", "train"), ("object", "")) if role in taken}
        headers = {role: f"({role})" if role in taken else role for role in roles}
        source = frame.assign(**{headers[role]: values for role, values in roles.items()})
        data = {"source": source, "objective": self._objective, "cache": False}
        data |= {f"{role}_column": header for role, header in headers.items()}
        settings, notes = self.get_params(), list[str]()
        settings.pop("threshold", None)
        if (name := settings.pop("id_column")) is not None:
            data["id_column"] = name if isinstance(name, str) else frame.columns[name]

        def tell(kind: str, value: Any) -> None:
            if kind == "note" and value not in notes:
                notes.append(value)
                warnings.warn(value, InputWarning, stacklevel=4)

        experiment = Experiment(data, training={"seed": settings.pop("seed")})
        with tempfile.TemporaryDirectory() as folder:
            self.search_ = search(experiment, folder, tell=tell, **settings)
            for note in self.search_["notes"]:
                tell("note", note)
            if self.search_["best"]["error"]:
                raise InputError(self.search_["best"]["error"])
            self._files = {file.name: file.read_bytes() for file in Path(folder, BEST).iterdir() if file.is_file()}
            self.predictor_ = Predictor.load(folder)
        del self._files[RECORD]
        beside = {header: source[header].map(as_text).tolist() for header in headers.values()}
        self._files[ROLES] = json_line({"features": list(frame.columns), "beside": beside}).encode()
        return self

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write an ordinary run, for `fastdg predict`, `export` and `adapt`."""
        check_is_fitted(self)
        if taken := [name for name in self._files if (Path(folder).expanduser() / name).exists()]:
            raise FileExistsError(f"saving would write over {taken[0]} in {folder}; choose another folder")
        with closing(OutputFolder(Path(folder).expanduser(), "run")) as output, output.together():
            for name, contents in self._files.items():
                output.write(name, contents)

    def _targets(self, y: np.ndarray) -> np.ndarray:
        return y.astype(float)

    def _frame(self, X: Any, reset: bool, **y: Any) -> pd.DataFrame:
        X = as_pandas(X)
        if not is_frame(X):
            X = check_array(X, dtype=None, ensure_all_finite="allow-nan", ensure_min_samples=1 + reset, estimator=self)
        validate_data(self, X, reset=reset, skip_check_array=True, **y)
        names = getattr(self, "feature_names_in_", [f"x{place}" for place in range(self.n_features_in_)])
        return pd.DataFrame(X).reset_index(drop=True).set_axis(list(names), axis=1)

    def _answers(self, X: Any, probabilities: bool = False) -> pd.DataFrame:
        check_is_fitted(self)
        return self.predictor_.predict(self._frame(X, reset=False), probabilities, cache=False)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has the run's files in place of the predictor, since later releases can open those."""
        return {name: value for name, value in super().__getstate__().items() if name != "predictor_"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_files" in state:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, MODEL).write_bytes(self._files[MODEL])
                self.predictor_ = Predictor.load(folder)


class DomainClassifier(ClassifierMixin, _Searching):
    """`fastdg.search` as a scikit-learn classifier. `fit(X, y, groups=domains)` takes a frame or a 2-D array.

    Each of the search's notes is a warning.

    Args:
        minutes, trials, learners, jobs: as `search` takes them.
        id_column: the name or place of a column that is no feature, and whose rows stay on one side of every split.
        threshold: by default `predict` gives the likeliest class. With "auto" it favours a rare class, as the search
            and `predictor_` do. With a number, it gives the second of two classes where that is at least so likely.

    Attributes:
        search_: what `search` returned, with the `winner` and the `expectation` for a new domain.
        predictor_: the winner's `Predictor`.
    """

    _objective = "classification"
    threshold: float | str | None = "auto"  # of a pickle that lacks it

    def __init__(
        self,
        minutes: float | None = 3,
        trials: int | None = None,
        seed: int = 0,
        *,
        learners: Sequence[str] | None = None,
        jobs: int | None = 1,
        id_column: str | int | None = None,
        threshold: float | str | None = None,
    ) -> None:
        super().__init__(minutes, trials, seed, learners=learners, jobs=jobs, id_column=id_column)
        self.threshold = threshold

    def predict(self, X: Any) -> np.ndarray:
        if self.threshold == "auto":
            chosen = self._answers(X)["class"].astype(str)
            return np.asarray(self.classes_[self._names().get_indexer(chosen)])
        shares = self.predict_proba(X)
        places = shares.argmax(1) if self.threshold is None else (shares[:, 1] >= self.threshold).astype(int)
        return np.asarray(self.classes_[places])

    def predict_proba(self, X: Any) -> np.ndarray:
        return np.asarray(self._answers(X, probabilities=True)["probability_" + self._names()])

    def _targets(self, y: np.ndarray) -> np.ndarray:
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        is_a_share = isinstance(self.threshold, float) and 0 < self.threshold < 1 and len(self.classes_) == 2
        if not (is_a_share or self.threshold in (None, "auto")):
            raise InputError(f'threshold must be None, "auto" or a probability for two classes, got {self.threshold!r}')
        return y

    def _names(self) -> pd.Index:
        names = pd.Index([as_text(one) for one in self.classes_.tolist()])
        if lost := set(names) - set(map(str, self.predictor_.blueprint.classes)):
            raise InputError(
                f"the label {min(lost)!r} was read as another spelling of a class; spell each class one way"
            )
        return names


class DomainRegressor(RegressorMixin, _Searching):
    """As `DomainClassifier`, for one numeric target."""

    _objective = "regression"

    def predict(self, X: Any) -> np.ndarray:
        return np.array(self._answers(X).iloc[:, 1])
