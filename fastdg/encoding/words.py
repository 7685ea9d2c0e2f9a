"""A column of free text, by its words, or of lists, by their tags."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdg.data.dataset import DomainDataset
from fastdg.encoding.column import ColumnEncoder, block_scale
from fastdg.encoding.encoder import Context
from fastdg.encoding.lookup import Lookup, label_weights
from fastdg.reading.cells import UNSPACED, Typed, as_cell, as_text
from fastdg.reading.table import Table

WORD = re.compile(f"[{UNSPACED}]|[^\\s!-/:-@\\[-`{{-~\u2000-\u206f\u3000-\u303f{UNSPACED}]+|[!?]")
TAG = re.compile(r"""'([^']*)'|"([^"]*)"|([^\s,'"\[\]][^,\[\]]*)""")  # in a list that a file of text has
MOST_TERMS, MOST_WORDS, TOPICS = 50_000, 512, 48


@dataclass(kw_only=True)
class WordsEncoder(ColumnEncoder):
    """TF-IDF of its words and pairs of words, reduced to its main topics and to what it says of the label."""

    kind = "words"

    name: str
    terms: list[str] = field(repr=False)
    width: int
    precision: str = "float64"  # of its sums. In float32 their order would decide some of a tree's splits.
    tags: bool = False

    def __post_init__(self) -> None:
        self.shape = [self.width]

    @cached_property
    def lookup(self) -> Lookup:
        """Each term's IDF, and then its weights times that."""
        return Lookup(len(self.terms), 1 + self.width)

    @cached_property
    def places(self) -> dict[str, int]:
        return {term: place for place, term in enumerate(self.terms)}

    @classmethod
    def of(cls, table: Table, header: str, train: DomainDataset, tags: bool = False) -> "WordsEncoder | None":
        from scipy.sparse import csr_array
        from sklearn.preprocessing import normalize
        from sklearn.utils.extmath import randomized_svd

        texts = [_terms_in(table, header, tags)[row] for row in train.positions.tolist()]
        ranked = sorted(Counter(chain.from_iterable(texts)).items(), key=lambda pair: (-pair[1], pair[0]))[:MOST_TERMS]
        if not (counts := {term: count for term, count in ranked if 1 < count < len(texts)}):
            return None
        places = {term: place for place, term in enumerate(counts)}
        idf = 1 + np.log((1 + len(texts)) / (1 + np.array([*counts.values()])))
        found = [[places[term] for term in text if term in places] for text in texts]
        columns, ends = np.fromiter(chain.from_iterable(found), np.int32), np.cumsum([0, *map(len, found)])
        x = normalize(csr_array((idf[columns], columns, ends.astype(np.int32)), (len(texts), len(places))))

        topics = randomized_svd(x, min(TOPICS, *x.shape), n_iter=3, random_state=0)[2].T
        topics /= block_scale(max(float((x @ topics).var(0).mean()), 1e-3), 4 * topics.shape[1])
        weights, held_out = label_weights(x, train, penalty=2.0)
        own = cls(name=header, terms=[*counts], width=topics.shape[1] + weights.shape[1], tags=tags)
        columns_of_terms = torch.column_stack([torch.ones(len(idf)), torch.from_numpy(topics), weights])
        own.lookup.table[:-1] = torch.from_numpy(idf)[:, None] * columns_of_terms
        own.lookup.held_out = train.positions, held_out
        return own

    def is_free_text(self) -> bool:
        return not self.tags

    def values(self, table: Table, context: Context) -> Tensor:
        """The places of each text's distinct terms, filled up with the place after the last."""
        texts = _terms_in(table, self.name, self.tags)
        found = [[self.places[term] for term in text if term in self.places] for text in texts]
        lengths = np.array([*map(len, found)])
        places = np.full((len(found), max(1, lengths.max())), len(self.terms), np.int32)
        places[np.arange(places.shape[1]) < lengths[:, None]] = [*chain.from_iterable(found)]
        return torch.from_numpy(places)

    def forward(self, values: Tensor) -> Tensor:
        rows = self.lookup(values).to(getattr(torch, self.precision))
        result: Tensor = rows[:, :, 1:].sum(1) / rows[:, :, :1].square().sum(1).sqrt().clamp(min=1)
        return result.float()

    def graph_inputs(self, table: Table, context: Context) -> dict[str, Tensor]:
        """Two places wide at least, since a tracer takes a width of 1 for fixed."""
        return {self.name: nn.functional.pad(self.values(table, context).long(), (0, 1), value=len(self.terms))}

    def examples(self) -> list[str]:
        some = [self.terms[:3], *(self.terms[start::7][: 3 * start] for start in range(7)), ["xyzzy"]]
        return [str(terms) if self.tags else " ".join(terms) for terms in some]

    def sums_in_float32(self) -> bool:
        return self.precision == "float32"

    def for_export(self) -> dict[str, Any]:
        return {"words": {"pattern": WORD.pattern, "most": MOST_WORDS}}

    def networks(self) -> list[nn.Module]:
        return [self.lookup]

    def in_words(self) -> dict[str, str]:
        return {self.name: f"{'lists of tags' if self.tags else 'free text'}, as TF-IDF of {len(self.terms):,} terms"}


def words_of(text: str) -> list[str]:
    return WORD.findall(unicodedata.normalize("NFKC", text).casefold())[:MOST_WORDS]


def _terms_of(cell: str, tags: bool) -> list[str]:
    if not tags:
        return [*dict.fromkeys([*(words := words_of(cell)), *map(" ".join, pairwise(words))])]
    found = cell.value if isinstance(cell, Typed) and np.iterable(cell.value) else map("".join, TAG.findall(cell))
    return sorted({as_text(tag).casefold() for tag in found} - {""})


def _terms_in(table: Table, header: str, tags: bool) -> list[list[str]]:
    if (key := ("terms", header, tags)) not in table.computed:
        cells = table[header].cells
        texts = map(as_cell, cells) if cells.ndim > 1 else table[header].texts()  # Codes in lists of one length.
        table.computed[key] = [_terms_of(text, tags) for text in texts]
    terms: list[list[str]] = table.computed[key]
    return terms
