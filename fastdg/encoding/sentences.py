"""A table's free text, by its meaning: the features of a frozen sentence encoder."""

from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any, cast

import torch
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg.data.dataset import DomainDataset, unlabelled
from fastdg.encoding.column import ColumnEncoder, block_scale
from fastdg.encoding.encoder import Context
from fastdg.encoding.frozen import FrozenEncoder
from fastdg.encoding.text import TextEncoder, encoder_for
from fastdg.models.huggingface import is_hugging_face, tokeniser_files
from fastdg.reading.table import Table

NONE = "none"
TOKENS = "input_ids", "attention_mask"


@dataclass(kw_only=True)
class SentenceEncoder(ColumnEncoder):
    """Of all these columns' texts, joined."""

    kind = "sentences"
    joins_others = True

    names: list[str]
    inputs: FrozenEncoder
    mean: list[float] = field(default_factory=list, repr=False)
    scale: float = 1.0

    def __post_init__(self) -> None:
        self.shape = self.inputs.shape

    @property
    def tokens(self) -> TextEncoder:
        return cast(TextEncoder, self.inputs.inputs)

    @classmethod
    def of(cls, table: Table, names: list[str], train: DomainDataset, context: Context) -> "SentenceEncoder | None":
        """An encoder that the user named must load. The usual one is left out, with a note, where it cannot."""
        if (backbone := context.request.text_encoder) == NONE:
            return None
        if backbone and not is_hugging_face(backbone):
            raise InputError(f"--text-encoder takes hf:NAME or {NONE}, got {backbone!r}")
        if not backbone and not find_spec("transformers"):
            context.notes.append("text is read as TF-IDF alone; pip install 'fastdg[text]' adds a sentence encoder")
            return None
        some = train.positions.numpy()[:: 1 + len(train) // 500]
        backbone = backbone or encoder_for(joined_texts(table.at(some), names))
        if backbone not in table.computed:
            try:
                model = SimpleNamespace(backbone=backbone, pretrained=True, mean=None, std=None)
                files = tokeniser_files(backbone, context.request.plain_preprocessing)
                tokens = TextEncoder(column="text", files=files)
                table.computed[backbone] = FrozenEncoder.above(tokens, train, model, context)
            except InputError as error:
                if context.request.text_encoder:
                    raise
                table.computed[backbone] = f"text is read as TF-IDF alone: {error}"
        if isinstance(frozen := table.computed[backbone], str):
            context.notes.append(frozen)
            return None
        own = cls(names=names, inputs=frozen)
        features = own.values(table, context)[train.positions]
        scale = block_scale(float(features.var(0, correction=0).mean()), features.shape[1])
        return replace(own, mean=features.mean(0).tolist(), scale=scale)

    def headers(self) -> list[str]:
        return self.names

    def values(self, table: Table, context: Context) -> Tensor:
        if (key := (self.inputs.blueprint.backbone, *self.names)) not in table.computed:
            # Its `prepare` would tokenise them all, only to say how many are cut off. TF-IDF has those words.
            prepared = unlabelled(joined_texts(table, self.names), self.tokens.tokenise)
            table.computed[key] = torch.from_numpy(self.inputs.embed(prepared, context).x)
        features: Tensor = table.computed[key]
        return features

    def unembedded(self, samples: DomainDataset, context: Context) -> int:
        texts = Table.of_texts(samples.x.name, "text", joined_texts(samples.x, self.names))
        return self.inputs.unembedded(unlabelled(texts), context)

    def forward(self, values: Tensor) -> Tensor:
        return (values - torch.tensor(self.mean)) / self.scale

    def graph_inputs(self, table: Table, context: Context) -> dict[str, Tensor]:
        return self.tokens.tokenise(joined_texts(table, self.names))

    def in_graph(self, *inputs: Tensor) -> Tensor:
        return self.forward(self.inputs.network(dict(zip(TOKENS, inputs, strict=True))))

    def for_export(self) -> dict[str, Any]:
        about = self.tokens.for_export()
        return {"text": about.pop("preprocessing") | {"columns": self.names}} | about

    def networks(self) -> list[nn.Module]:
        return self.inputs.networks()

    def in_words(self) -> dict[str, str]:
        return dict.fromkeys(self.names, f"the features of {self.inputs.blueprint.backbone}")


def joined_texts(table: Table, names: list[str]) -> list[str]:
    return ["\n".join(filter(None, texts)) for texts in zip(*(table[name].texts() for name in names), strict=True)]
