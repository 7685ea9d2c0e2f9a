"""SMILES, as Morgan fingerprints."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset, LazyRows
from fastdg.encoding.column import BLOCK_WEIGHT, ColumnEncoder
from fastdg.encoding.encoder import Context, Encoder
from fastdg.reading import molecules
from fastdg.reading.new_inputs import NewInputs, read_columns
from fastdg.reading.table import Table
from fastdg.reading.task import Task


@dataclass(kw_only=True)
class MoleculeEncoder(Encoder):
    kind = "molecule"

    column: str
    radius: int = 2
    bits: int = 2048

    def __post_init__(self) -> None:
        self.shape = [self.bits]

    @classmethod
    def fit(cls, task: Task, backbone: str | None, context: Context) -> Encoder:
        return cls(column=task.train.x.headers[0])

    def read(self, inputs: Any, context: Context) -> NewInputs:
        return read_columns(inputs, [self.column], context.request, context.notes)

    def prepare(self, samples: DomainDataset, context: Context) -> DomainDataset:
        own = FingerprintEncoder(name=self.column, radius=self.radius, bits=self.bits)
        return own.readable(samples, context).with_inputs(own.fingerprints(samples.x))


@dataclass(kw_only=True)
class FingerprintEncoder(ColumnEncoder):
    """The same bits beside a table's other columns, each molecule's at one length."""

    kind = "fingerprint"

    name: str
    radius: int = 2
    bits: int = 2048

    def __post_init__(self) -> None:
        self.shape = [self.bits]

    def readable(self, samples: DomainDataset, context: Context) -> DomainDataset:
        """In a later file an empty cell is a gap, which sets no bit."""
        table, smiles, bits = samples.x, samples.x[self.name].texts(), self._set_bits(samples.x)
        bad = [row for row in samples.positions.tolist() if bits[row] is None and (smiles[row] or not context.later)]
        if bad and not context.request.skip_bad_molecules:
            raise InputError(
                f"{table.where(bad[0])} has {smiles[bad[0]][:60]!r}, which is not a SMILES of at most "
                f"{molecules.MOST_CHARACTERS} characters; --skip-bad-molecules leaves such rows out"
            )
        context.skipped["not a molecule"] = list(map(table.where, bad))
        return samples.subset(~torch.isin(samples.positions, torch.tensor(bad, dtype=torch.int64)))

    def fingerprints(self, table: Table) -> LazyRows:
        from scipy.sparse import csr_array

        bits = [some or [] for some in self._set_bits(table)]
        ends, places = np.cumsum([0, *map(len, bits)]), np.fromiter(chain.from_iterable(bits), np.int32)
        return LazyRows(csr_array((np.ones(ends[-1], np.uint8), places, ends), (len(bits), self.bits)))

    def _set_bits(self, table: Table) -> list[list[int] | None]:
        """None for a cell that is no molecule."""
        if (key := (self.name, self.radius, self.bits)) not in table.computed:
            generators = molecules.rdkit("Chem.rdFingerprintGenerator")
            morgan = generators.GetMorganGenerator(radius=self.radius, fpSize=self.bits)
            parsed = molecules.parsed(table[self.name].texts())
            table.computed[key] = [one and [*morgan.GetFingerprint(one).GetOnBits()] for one in parsed]
        return table.computed[key]

    def values(self, table: Table, context: Context) -> Tensor:
        return torch.from_numpy(self.fingerprints(table)[:])

    def forward(self, values: Tensor) -> Tensor:
        return values * (8 * BLOCK_WEIGHT / values.sum(1, keepdim=True).clamp(min=1)).sqrt()

    def examples(self) -> list[str]:
        return ["CCO", "c1ccccc1N", "CC(=O)Oc1ccccc1C(=O)O", ""]

    def in_words(self) -> dict[str, str]:
        return {self.name: f"a molecule, as {self.bits:,} bits of its fingerprint"}
