"""A table's features: an encoder for each column, side by side."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import nn

from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset
from fastdg.encoding.basic_columns import basic_encoder
from fastdg.encoding.category import LONG_CODE, CategoryEncoder
from fastdg.encoding.column import ColumnEncoder
from fastdg.encoding.date import DateEncoder
from fastdg.encoding.encoder import Context, Encoder, state_of
from fastdg.encoding.graph import REAL_ROWS, Check, Exportable, evenly_spread
from fastdg.encoding.matrix import side_by_side
from fastdg.encoding.molecule import FingerprintEncoder
from fastdg.encoding.number import NumberEncoder
from fastdg.encoding.sentences import TOKENS, SentenceEncoder
from fastdg.encoding.statistics import OTHER_UNITS
from fastdg.encoding.table_graph import FromColumns, made_up_rows
from fastdg.encoding.vector import VectorEncoder
from fastdg.encoding.words import WordsEncoder, words_of
from fastdg.models.small import WIDE
from fastdg.reading.cells import Cells, Column, word_in
from fastdg.reading.column_files import holds_columns
from fastdg.reading.new_inputs import NewInputs, read_columns
from fastdg.reading.table import Table, key_of
from fastdg.reading.task import Task

OF_CODES = re.compile(r"(?i)(.*[\W_])?(zip|(zip|post|postal)?[ _]?code|plz|fips|icd\d*)")  # a header
CODE = re.compile(r"[A-Za-z]{1,3}[-.]?\d[\w.-]*")
SENTENCE = 4  # words
FOR_INPUTS = "kind name formats percent decimal notation local last_year as_written tags terms radius bits"


@dataclass(kw_only=True)
class TableEncoder(Encoder):
    kind = "table"
    depends_on_rows = True

    columns: list[ColumnEncoder]
    gaps: list[str] = field(default_factory=list)  # the user's own marks
    class_numbers: bool | None = False  # as the setting was in training; None takes the names only from shards

    def __post_init__(self) -> None:
        self.shape = [sum(column.shape[0] for column in self.columns)]

    @classmethod
    def fit(cls, task: Task, backbone: str | None, context: Context) -> Encoder:
        """A column that the user named, and that cannot serve, is refused and not left out."""
        table, train, request, columns = task.train.x, task.train, context.request, []
        is_basic = request.tables == "basic" and task.kind == "table"
        for column in table.columns:
            if not isinstance(found := (basic_encoder if is_basic else _encoder_of)(column, task, context), str):
                columns.append(found)
            elif request.feature_columns and found.startswith("looks"):
                raise InputError(f"the column {column.header!r} {found}, so it cannot be one of --feature-columns")
            else:
                context.notes.append(f"the column {column.header!r} {found}, and is left out")
        if not columns:
            raise InputError("; ".join(["no column can serve as a feature", *context.notes[-3:]]))
        scales = [column.scale for column in columns if isinstance(column, NumberEncoder)]
        if len(scales) >= WIDE and max(scales) < OTHER_UNITS * min(scales):  # An embedding's geometry matters.
            common: dict[str, Any] = {"scale": float(np.sqrt(np.mean(np.square(scales)))), "logarithm": None}
            columns = [replace(one, **common) if isinstance(one, NumberEncoder) else one for one in columns]
        if texts := sorted(one.name for one in columns if one.is_free_text()):
            texts.sort(key=lambda name: sum(map(len, table[name].cells[train.positions.numpy()])))  # A title first.
            columns += filter(None, [SentenceEncoder.of(table, texts, train, context)])
        if not is_basic:  # In an order of their own, so that the file's makes no other model.
            columns.sort(key=lambda one: [*map(key_of, one.headers())])
        return cls(columns=columns, gaps=request.gaps or [], class_numbers=request.class_numbers)

    def headers(self) -> list[str]:
        return [*dict.fromkeys(header for column in self.columns for header in column.headers())]

    def read(self, inputs: Any, context: Context) -> NewInputs:
        if (as_numbers := self.class_numbers) is None:
            as_numbers = not (isinstance(inputs, str | Path) and holds_columns(Path(inputs).expanduser()))
        request = replace(context.request, class_numbers=as_numbers)
        later = read_columns(inputs, self.headers(), request, context.notes)
        if not any(self.gaps):
            return later
        decimals = {one.name: getattr(one, "decimal", None) for one in self.columns if not one.joins_others}
        columns = [
            later.x[name].without(self.gaps, context.request.decimal or decimals[name] or ".") for name in decimals
        ]
        return later._replace(x=replace(later.x, columns=columns))

    def prepare(self, samples: DomainDataset, context: Context) -> DomainDataset:
        for column in self.columns:
            samples = column.readable(samples, context)
        return samples.with_inputs(side_by_side(self.columns, samples.x, context))

    def unembedded(self, samples: DomainDataset, context: Context) -> int:
        return sum(column.unembedded(samples, context) for column in self.columns)

    def networks(self) -> list[nn.Module]:
        return [network for column in self.columns for network in column.networks()]

    def usual_backbone(self) -> str:
        return "tabular" if len(self.columns) < WIDE else "adapter"

    def possible_inputs(self) -> float:
        return math.prod(float(column.possible_inputs()) for column in self.columns)

    def normalisation(self, backbone: str, train: DomainDataset, roots: bool, plain: bool) -> dict[str, Any]:
        """Each column's encoder has done it."""
        return {"mean": [0.0] * self.shape[0], "std": [1.0] * self.shape[0]}

    def for_export(self) -> dict[str, Any]:
        """Only what is needed to make the inputs."""
        states = (state_of(column) for column in self.columns if not column.joins_others)
        columns = [{key: state[key] for key in FOR_INPUTS.split() if key in state} for state in states]
        about = {key: value for column in self.columns for key, value in column.for_export().items()}
        return {"preprocessing": {"kind": self.kind, "columns": columns}} | about

    def graph(self, model: nn.Module, normalisation: dict[str, Any], source: Any) -> Exportable:
        module = FromColumns([one.for_graph(self.gaps) for one in self.columns], model)
        strings = {column.name: known for column in self.columns if (known := column.known_strings())}

        def check(rows: Table, is_real: bool = False) -> Check:
            return Check(module.inputs_for(rows), {name: rows[name].texts() for name in strings}, rows, is_real)

        checks = [check((made_up := made_up_rows(self.columns, model)).at([0])), check(made_up)]
        with suppress(InputError, OSError):  # It cannot be read as the training data was.
            if len(real := self.read("" if source is None else source, Context(later=True)).x):
                checks.append(check(real.at(evenly_spread(len(real), REAL_ROWS)), is_real=True))
        traced = module.inputs_for(made_up_rows(self.columns))
        axes = {name: {0: "batch"} for name in traced}
        for name in (name for name, x in traced.items() if x.dim() == 2 and not x.is_floating_point()):
            axes[name][1] = "tokens" if name in TOKENS else f"terms of {name}"
        return Exportable(module.eval().requires_grad_(False), traced, axes, checks, strings)

    def sums_in_float32(self) -> bool:
        return any(column.sums_in_float32() for column in self.columns)

    def in_place_of(self, fresh: Encoder) -> Encoder:
        """Only a lookup that was just fitted knows its rows' held-out values."""
        new = {repr((one.kind, one.headers(), one.shape)): one for one in fresh.column_encoders() if one.networks()}
        return replace(self, columns=[new.get(repr((one.kind, one.headers(), one.shape)), one) for one in self.columns])

    def column_encoders(self) -> list[ColumnEncoder]:
        return self.columns

    def in_words(self) -> dict[str, str]:
        result: dict[str, str] = {}
        for column in sorted(self.columns, key=lambda column: column.joins_others):
            for header, words in column.in_words().items():
                result[header] = f"{result[header]}, and {words}" if header in result else words
        return result


def _encoder_of(column: Column, task: Task, context: Context) -> ColumnEncoder | str:
    """Or why it is no feature."""
    table, train, request, header = task.train.x, task.train, context.request, column.header
    rows, role = train.positions.numpy(), task.columns.get(header)
    if role == "the smiles":
        return FingerprintEncoder(name=header)
    if task.kind == "text" or (role == "the text" and (request.text_column or _mean_words(column, rows) > 1.5)):
        return WordsEncoder.of(table, header, train) or "has no word that recurs"
    is_named = key_of(header) in map(key_of, request.categorical_columns or ())
    if not is_named and (found := VectorEncoder.of(column, rows) or DateEncoder.of(column, rows, context)):
        return found
    if column.has("[") and all(re.fullmatch(r"(?s)\[.*\]", text) for text in filter(word_in, column.cells[rows])):
        return WordsEncoder.of(table, header, train, tags=True) or "has no tag that recurs"
    cells = column.read(decimal := request.decimal or table.decimal_mark(column)).at(rows)
    if cells.words.any() and len(np.unique(cells.numbers)) > 10:  # Among fewer, <5 and >5 are levels.
        cells = cells.with_limits(decimal)
    numbers = cells.numbers[~np.isnan(cells.numbers)]
    words = int(np.count_nonzero(cells.words)) if len(numbers) < len(rows) else 0
    if len(numbers) + words == 0:
        return "is empty in the training data"
    codes = _long_codes(column, rows, numbers)
    if not (is_named or codes or words > len(numbers) or _holds_codes(column, cells, numbers, train)):
        if numbers.min() == numbers.max() and len(numbers) > 0.95 * len(rows):
            return "has one value in the training data"
        return NumberEncoder.of(table, column, cells, decimal, request)
    distinct = codes or len(set(cells.names().tolist()) - {""})
    is_unique, length = distinct > max(10, (len(numbers) + words) / 2), _mean_words(column, rows)
    if not is_named and (length > 1.5 if is_unique else length >= SENTENCE and distinct > 30):
        return WordsEncoder.of(table, header, train) or "looks like an id"
    if is_unique and not is_named:
        return "looks like an id (see --categorical-columns and --text-column)"
    own = CategoryEncoder.of(column, train, decimal)
    return "has one value in the training data" if own.shape == [1] and len(numbers) + words == len(rows) else own


def _mean_words(column: Column, rows: NDArray[np.int64]) -> float:
    """A code such as AB-12-x is one word."""
    texts = [text for text in column.at(rows[:: 1 + len(rows) // 200]).texts() if text]
    return sum(len(text.split() if text.isascii() else words_of(text)) for text in texts) / max(1, len(texts))


def _long_codes(column: Column, rows: NDArray[np.int64], numbers: NDArray[np.float64]) -> int:
    """How many it has. It has none if a float tells most of its rows apart, as it does times in nanoseconds."""
    if np.abs(numbers).max(initial=0) < 1e15 or len(np.unique(numbers)) > max(10, len(numbers) / 2):
        return 0
    texts = set(column.at(rows).texts()) - {""}
    return len(texts) if sum(map(bool, map(LONG_CODE.fullmatch, texts))) > len(texts) / 2 else 0


def _holds_codes(column: Column, cells: Cells, numbers: NDArray[np.float64], train: DomainDataset) -> bool:
    """Of a column that is mostly numbers: whether they only name things."""
    words = [word for word in cells.words[np.isnan(cells.numbers)].tolist() if word]
    if not (words or column.typed or not (numbers % 1).any()):
        return False
    distinct = np.unique(numbers)
    if len(distinct) <= 10 and len(words) > len(numbers) / 20:  # levels such as 1, 2 and "3+"
        return True
    if len(distinct) > max(10, len(numbers) / 2) or len(distinct) <= 2:
        return len(distinct) <= 2 and column.typed and not column.has(".")
    texts = set() if column.is_numeric else set(column.at(train.positions.numpy()).texts())
    has_leading_zeros = any(re.fullmatch(r"0\d{2,}", text) for text in texts)
    if has_leading_zeros or sum(map(bool, map(CODE.fullmatch, words))) > len(numbers) / 100:
        return True
    if column.typed:  # pandas leaves numbers as strings where one cell has ? or 3,5.
        return not any(text.strip("+-.0123456789") for text in texts)
    if (distinct % 1).any() or OF_CODES.fullmatch(column.header):
        return not (distinct % 1).any()
    # Postcodes: long numbers of one length that recur, and that are neither round nor one for each domain.
    is_scattered = distinct[0] > 2100 and np.ptp(distinct) > 3 * len(distinct) and (distinct % 5 > 0).mean() > 0.5
    recurs = max(len(train.domains.unique()), 10) < len(distinct) <= len(numbers) / 5
    return bool(is_scattered and recurs and len(str(int(distinct[0]))) == len(str(int(distinct[-1]))))
