"""A column of names or codes."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastdg.data.dataset import DomainDataset
from fastdg.encoding.column import ColumnEncoder
from fastdg.encoding.encoder import Context
from fastdg.encoding.lookup import Lookup, label_weights
from fastdg.reading.cells import FLAGS, Column, each_distinct, word_in
from fastdg.reading.names import folded, rival_spellings
from fastdg.reading.table import Table

MOST_CATEGORIES = 100  # that get a column each
MOST_SPACED = 10_000  # spellings; with more, an export does not know them with a space before or after
LONG_CODE = re.compile(r"-?\d{16,}")  # of which a float would lose the last digits
ABBREVIATION = re.compile(r"[A-Z]{2,4}")


@dataclass(kw_only=True)
class CategoryEncoder(ColumnEncoder):
    """A 0 or a 1 for each of its `categories`. If there are `rare` ones too, then what each says of the label."""

    kind = "category"
    is_ordered = False

    name: str
    categories: list[str]
    rare: list[str] = field(default_factory=list)
    summaries: int = 0  # columns of what each says of the label
    decimal: str = "."  # for the categories that are numbers
    as_written: list[str] = field(default_factory=list)  # that are no gap, number or other spelling: NA, 0117, Aa
    spellings: list[str] = field(default_factory=list, repr=False)  # that training had, beside the names

    def __post_init__(self) -> None:
        self.shape = [len(self.categories) + self.summaries]

    @cached_property
    def lookup(self) -> Lookup:
        return Lookup(len(self.categories) + len(self.rare), self.summaries)

    @cached_property
    def places(self) -> dict[str, int]:
        """A flag is known in any of its usual spellings."""
        places = {name: place for place, name in enumerate(self.categories + self.rare)}
        meanings = {FLAGS.get(name): place for name, place in places.items()}
        if None not in meanings and len(meanings) == len(places):
            return {word: meanings[value] for word, value in FLAGS.items() if value in meanings}
        return places

    @cached_property
    def _seen(self) -> dict[str, int]:
        """The place of each known category, by the spellings that need no parsing."""
        texts = [*self.categories, *self.spellings[:MOST_SPACED]]
        names = _names(Column(self.name, np.array(texts, object)), self.decimal, self.as_written).tolist()
        return {text: self.places[name] for text, name in zip(texts, names, strict=True) if name in self.places}

    @classmethod
    def of(cls, column: Column, train: DomainDataset, decimal: str) -> "CategoryEncoder":
        rows = train.positions.numpy()
        as_written = _as_written(column.at(rows), train)
        names = _names(column, decimal, as_written)[rows].tolist()
        if (distinct := set(names) - {""}) <= FLAGS.keys():
            first = {FLAGS[name]: name for name in sorted(distinct)}
            names = [name and first[FLAGS[name]] for name in names]
        counts = Counter(filter(None, names))
        ranked = [name for name, _ in sorted(counts.items(), key=lambda pair: (-pair[1], pair[0]))]
        categories, rare = sorted(ranked[:MOST_CATEGORIES]), ranked[MOST_CATEGORIES:]
        own = cls(name=column.header, categories=categories, rare=rare, decimal=decimal, as_written=as_written)
        own.spellings = sorted(set(column.at(rows).texts()) - {"", *ranked})
        if rare:
            from scipy.sparse import csr_array

            places = [own.places.get(name, len(ranked)) for name in names]
            x = csr_array((np.ones(len(rows)), (np.arange(len(rows)), places)), (len(rows), len(ranked) + 1))
            weights, held_out = label_weights(x[:, :-1], train, penalty=2.0)
            own.summaries = weights.shape[1]
            own.__post_init__()
            own.lookup.table[:-1], own.lookup.held_out = weights, (train.positions, held_out)
        return own

    def values(self, table: Table, context: Context) -> Tensor:
        column = table[self.name]
        if context.later and not column.is_numeric and self._seen.keys() >= set(texts := column.texts()):
            return torch.from_numpy(np.array([self._seen[text] for text in texts], np.int64))
        names, unknown = _names(table[self.name], self.decimal, self.as_written), len(self.categories + self.rare)
        places = each_distinct(lambda name: self.places.get(name, unknown), names, np.int64)
        if len(new := names[(places == unknown) & (names != "")]):
            context.notes.append(
                f"the column {self.name!r} has {len(new)} value(s) that count as unknown, such as {new[0][:40]!r}"
            )
        elif context.later and (places == unknown).all():
            context.notes.append(
                f"the column {self.name!r} is empty throughout; training had {listed(self.categories)}"
            )
        return torch.from_numpy(places)

    def forward(self, values: Tensor) -> Tensor:
        x = (values[:, None] == torch.arange(len(self.categories))).float()
        return torch.cat([x, self.lookup(values)], 1) if self.summaries else x

    def comparable(self, table: Table, context: Context) -> NDArray[np.float64]:
        places = self.values(table, context).numpy()
        return np.where(places == len(self.categories + self.rare), np.nan, places)

    def known_strings(self) -> dict[str, int]:
        """A graph cannot fold case or parse a number, so it is given every likely spelling."""
        names = {*self.places, *self.spellings}
        names |= {form(name) for name in names for form in (str.lower, str.upper, str.title, str.capitalize)}
        names |= {f"{name}.0" for name in names if name.lstrip("-").isdigit()}
        if len(names) < MOST_SPACED:
            names |= {spaced for name in names for spaced in (f" {name}", f"{name} ")}
        texts = sorted(names | {""})
        places = self.values(Table.of_texts("", self.name, map(str.strip, texts)), Context())
        return dict(zip(texts, places.tolist(), strict=True))

    def examples(self) -> list[str]:
        return [*self.categories[:8], *self.rare[:2], *self.spellings[:2], "", "a category that is new"]

    def networks(self) -> list[nn.Module]:
        return [self.lookup] if self.summaries else []

    def possible_inputs(self) -> float:
        return len(self.categories + self.rare)

    def in_words(self) -> dict[str, str]:
        return {self.name: listed(self.categories + self.rare)}


def _names(column: Column, decimal: str, as_written: list[str]) -> NDArray[np.object_]:
    names = column.read(decimal, "plain").names()
    if as_written:
        texts = np.array(column.texts(), object)
        names = np.where(each_distinct(set(as_written).__contains__, texts, bool), texts, names)
    return names


def _as_written(column: Column, train: DomainDataset) -> list[str]:
    distinct = set(texts := column.texts())
    # Only where 0117 stands beside 117 does a zero matter. Elsewhere a spreadsheet may drop it, and do no harm.
    by_number = Counter(text.lstrip("0") for text in distinct if text.isdigit())
    kept = {text for text in distinct if text.isdigit() and text[0] == "0" and by_number[text.lstrip("0")] > 1}
    kept |= set(filter(LONG_CODE.fullmatch, distinct))
    others = {unicodedata.normalize("NFC", text) for text in distinct if word_in(text)}
    if "NA" in distinct and ("" in distinct or sum(map(bool, map(ABBREVIATION.fullmatch, others))) > len(others) / 2):
        kept |= set() if {text.casefold() for text in others} <= FLAGS.keys() else {"NA"}
    has_rivals = len(set(map(folded, distinct))) < len(distinct)
    for rivals in rival_spellings(texts, train.domains.tolist()) if has_rivals else ():
        kept |= set(rivals) if len(rivals[0]) <= 2 and rivals[0].casefold() not in FLAGS else set()
    return sorted(kept)


def listed(categories: list[str]) -> str:
    return f"{len(categories):,} categories: {', '.join(categories[:6])}{', ...' * (len(categories) > 6)}"
