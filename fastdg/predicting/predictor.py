"""`Predictor`: the one route from inputs to answers."""

import copy
import os
import warnings
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg._shared._errors import InputWarning as InputWarning
from fastdg._shared._threads import held
from fastdg.data.dataset import DomainDataset, unlabelled
from fastdg.data.runtime import Runtime
from fastdg.encoding.encoder import Context, Encoder
from fastdg.models.blueprint import Blueprint
from fastdg.models.classifier import Classifier
from fastdg.outputs import BEST, MODEL, RESULTS, read_json
from fastdg.predicting.coverage import WithDistance, coverage_of, covering, known_to
from fastdg.predicting.export import Checked, export
from fastdg.reading.table_files import as_pandas, is_frame
from fastdg.reading.task import Request, skipped_notes
from fastdg.train.evaluation import Observed, observe
from fastdg.train.inference import infer
from fastdg.train.storage import read_model

if TYPE_CHECKING:
    import pandas as pd

Place = str | os.PathLike[str]
MANY_UNLIKE = 0.03  # of the rows; 1% is usual


@dataclass(eq=False)
class Predictor:
    """A trained model with the encoder that it was trained behind. `Predictor.load` makes one."""

    encoder: Encoder = field(repr=False)
    module: Classifier = field(repr=False)
    blueprint: Blueprint = field(repr=False)
    folder: Path | None = None  # of its run

    @staticmethod
    def load(folder: Place, trust_code: bool = False, *, model: Classifier | None = None) -> "Predictor":
        """Load the model in a run's folder, or the best one in a search's. Nothing is downloaded.

        Args:
            trust_code: a run whose backbone was a Python file holds a copy of it, which loading must execute.
            model: for a run of `fit`, your own modules, into which the weights are loaded.
        """
        path = Path(folder).expanduser()
        for file in filter(Path.is_file, (path, path / MODEL, path / BEST / MODEL)):
            return Predictor(*read_model(file, trust_code, model), file.absolute().parent)
        raise FileNotFoundError(f"{path} is not a finished run or search: it has no {MODEL}")

    def predict(
        self,
        inputs: Any,
        probabilities: bool = False,
        coverage: float | None = None,
        *,
        keep_columns: Sequence[str] = (),
        device: str | torch.device | None = None,
        workers: int | None = None,
        warn_unfamiliar: bool = False,
        **reading: Any,
    ) -> "pd.DataFrame":
        """A row for each input, with the columns of `fastdg predict`. A DataFrame's index is kept.

        Several threads may call it at once. The model is on one device at a time, so calls for two take turns.

        Args:
            inputs: a path, a DataFrame, an array, or a list of strings, paths or Pillow images.
            probabilities: add `probability_<class>` for each class.
            coverage: such as 0.9, adds the `set` of classes, or the `low` and `high`, that holds the truth so often.
            keep_columns: columns of a table to copy. If an answer has the same name, the copy is `input_<name>`.
            device: by default a GPU if there is one.
            workers: processes that decode images.
            warn_unfamiliar: warn, as `coverage` does, of how many rows are unlike any that the model knows.
            reading: the command's other flags, such as `text_column`, `decimal` or `skip_bad_images`.
                With `cache=False`, a frozen backbone's features are neither looked up nor kept.
        """
        import pandas as pd

        inputs, goal, classes = as_pandas(inputs), self.blueprint.goal, self.blueprint.classes
        names = list(map(str, classes))
        with held(self.module):
            if coverage is not None:  # It may be refused before any work.
                coverage_of(self.module).limits(coverage, names)
            known = known_to(self.module) if coverage or warn_unfamiliar else None
            runtime = Runtime.alone(self.module, device, "float32", workers)
        with _later(Request(**reading, augment=False), runtime) as context, closing(runtime.loader):
            later = self.encoder.read(inputs, context)
            if keep_columns and later.table is None:
                raise InputError("--keep-columns takes the columns of a table, and these inputs are none")
            kept = [later.table[name] for name in keep_columns] if later.table is not None else []
            samples = self.encoder.prepare(unlabelled(later.x), context) if len(later.names) else None
            if not samples:
                raise InputError("found nothing to predict for in the inputs")
            with closing(self._outputs(samples, context, with_distances=bool(known))) as computed:
                batches: Iterator[Tensor] = computed
                if coverage or known:
                    outputs = torch.cat([batch.cpu() for batch in computed]).reshape(len(samples), -1)
                    distances = outputs[:, -1].double() if known else torch.zeros(len(outputs))
                    outputs = outputs[:, : len(classes)]
                    batches = iter(outputs.split(1 << 14))
                values = np.concatenate([self._answers(some, probabilities) for some in batches])
            if known and (unlike := int(known.are_unlike(distances).sum())) > MANY_UNLIKE * len(samples):
                context.notes.append(
                    f"{unlike:,} of {len(samples):,} row(s) are unlike any that the model knows, so trust their "
                    "answers less; --coverage widens for them, and fastdg adapt may help"
                )
        rows = samples.positions.numpy()
        if (failed := np.isnan(values).any(1)).any():
            raise InputError(f"the model gives NaN for {later.names[rows[failed.argmax()]]}")

        columns: list[Any] = [_names_at(later.names, rows), *values.T]
        if goal.has_classes:
            headers = ["name", "class", "probability", *(f"probability_{name}" for name in classes if probabilities)]
            columns[1] = pd.Index(classes).take(columns[1].astype(int))
        else:
            headers = ["name", *(name if isinstance(name, str) else f"output {name}" for name in classes)]
        if coverage:
            with held(self.module):
                more = covering(self.module, outputs.double(), distances, coverage, goal, names)
            headers, columns = [*headers, *more], [*columns, *more.values()]
        for column in kept:
            own = inputs[column.header].to_numpy() if is_frame(inputs) and column.header in inputs else column.cells
            headers.append(f"input_{column.header}" if column.header in headers else column.header)
            columns.append(own[rows])
        index = inputs.index[later.table.lines[rows] - 1] if is_frame(inputs) and later.table is not None else None
        answers = pd.DataFrame(dict(enumerate(columns)), index)  # A target may itself be called "name".
        answers.columns = pd.Index(headers)
        return answers

    def _outputs(
        self, samples: DomainDataset, context: Context, with_distances: bool = False
    ) -> Generator[Tensor, None, None]:
        embedded = self.encoder.embed(samples, context)
        with held(self.module, context.runtime.device):
            # Left in training mode, it would be put back into it while another thread was still using it.
            module = WithDistance(self.module) if with_distances else self.module
            yield from infer(module.eval(), embedded, context.runtime)

    def _answers(self, outputs: Tensor, probabilities: bool) -> np.ndarray:
        """The class and its probability; or each target's value; or each label's probability."""
        outputs = outputs.cpu().double().reshape(len(outputs), -1)
        shares = self.blueprint.goal.answers(outputs)
        if not self.blueprint.goal.has_classes:
            return shares.numpy()
        chosen = self.module.decide(outputs)[:, None]
        return torch.column_stack([chosen, shares.gather(1, chosen), *([shares] if probabilities else [])]).numpy()

    def export(self, path: Place, format: str | None = None, *, data: Any = None) -> Checked:
        """Write one file that runs without fastdg. `format` is "onnx" or "pt2", and by default as the path ends.

        A model of tables or arrays is checked on rows of `data`, and by default on the training file's.
        """
        if self.blueprint.backbone is None:
            raise InputError("only your code knows this model's inputs; pass it to torch.export.export yourself")
        encoder, blueprint = self.encoder.of_inputs(), self.encoder.first_network(self.blueprint)
        results = read_json(self.folder / RESULTS) if self.folder else None
        if data is not None:
            encoder.read(data, Context(later=True))  # Unlike the training file, it must be readable.
        source, out = (results or {}).get("config", {}).get("data") if data is None else data, Path(path).expanduser()
        with ExitStack() as stack:
            for module in (self.module, *self.encoder.networks()):
                stack.enter_context(held(module))
            model, encoder = copy.deepcopy((self.whole(), encoder))
        return export(model, blueprint, self.blueprint.objective, encoder, out, format, source, self._in_float32)

    def _in_float32(self, x: Any) -> Tensor:
        """The outputs behind `predict`'s answers on the CPU, with no backbone in bfloat16."""
        with held(self.module):
            runtime = Runtime.alone(self.module, "cpu", "float32", 0)
        context = Context(runtime=runtime, later=True, exact=True)
        with closing(runtime.loader):
            return torch.cat([*self._outputs(self.encoder.prepare(unlabelled(x), context), context)])

    def observe(self, encoded: DomainDataset, runtime: Runtime) -> Observed:
        # For a run's scores, of samples that its encoder has been applied to.
        return observe(self.module, encoded, runtime, detail=True)

    def whole(self) -> Classifier:
        """The module, with any frozen backbone in front of it."""
        return self.encoder.before(self.module)


@dataclass
class Preprocess:
    encoder: Encoder

    def __call__(self, inputs: Any) -> Any:
        with _later(Request(augment=False, cache=False), Runtime.of(nn.Identity())) as context:
            return self.encoder.preprocess(inputs, context)


def load(run_dir: Place, model: Classifier | None = None, *, trust_code: bool = False) -> Classifier:
    """The model that a run or a search kept, on the CPU and in eval mode. The arguments are `Predictor.load`'s.

    `model.classes` names its outputs. `model.preprocess` turns an image file, a Pillow image or an array into one
    input; of a model of text or tables, it turns a list of strings or a table into a batch.
    """
    predictor = Predictor.load(run_dir, trust_code, model=model)
    whole = predictor.whole()
    whole.preprocess = Preprocess(predictor.encoder.of_inputs())
    return whole


def _names_at(names: Sequence[object], rows: np.ndarray) -> Any:
    """A million row numbers would take longer to list than to answer."""
    if isinstance(names, range):
        return names.start + names.step * rows
    return [names[row] for row in rows.tolist()]


@contextmanager
def _later(request: Request, runtime: Runtime) -> Iterator[Context]:
    yield (context := Context(request, runtime, later=True))
    for note in context.notes + skipped_notes(context.skipped):
        warnings.warn(note, InputWarning, stacklevel=4)
