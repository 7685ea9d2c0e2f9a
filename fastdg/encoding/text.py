"""Text, as a Hugging Face model's tokens."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg._shared._random import generator_for
from fastdg.data.dataset import DomainDataset
from fastdg.encoding.encoder import Context, Encoder
from fastdg.encoding.graph import Exportable
from fastdg.models.huggingface import Files, Tokenise, is_hugging_face, tokeniser_files
from fastdg.reading.new_inputs import NewInputs, read_columns
from fastdg.reading.task import Task

FOR_ENGLISH = "hf:sentence-transformers/all-MiniLM-L6-v2"
FOR_ANY_LANGUAGE = "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
ENGLISH = re.compile(  # Such words as "is", "to" and "we" are as common in other languages.
    r"(?i)\b(the|and|its?|this|that|with|not|you|your|are|but|very|have|from|they|were|what|will|would|good|great)\b"
)
LONG = 20  # words; so long an English text has one of those


def encoder_for(texts: list[str]) -> str:
    """English has a smaller encoder, which is of no use for other languages. So it needs signs of English."""
    counts = [(len(text.split()), len(ENGLISH.findall(text)), _is_in_another_script(text)) for text in texts]
    foreign = sum(other_script or (words >= LONG and not english) for words, english, other_script in counts)
    has_english = sum(english for _, english, _ in counts) > sum(words for words, _, _ in counts) / 40
    return FOR_ENGLISH if has_english and foreign <= len(texts) / 5 else FOR_ANY_LANGUAGE


def _is_in_another_script(text: str) -> bool:
    letters = [letter for letter in text[:200] if letter.isalpha()]
    return sum(not letter.isascii() for letter in letters) > len(letters) / 5


class _TakingTokens(nn.Module):
    """A text model whose inputs are two tensors, where its own is a dictionary."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        outputs: Tensor = self.model({"input_ids": input_ids, "attention_mask": attention_mask})
        return outputs


@dataclass(kw_only=True)
class TextEncoder(Encoder):
    kind = "text"

    column: str
    files: Files | None = field(repr=False)  # of its tokeniser; without any, a batch is a list of strings

    def __post_init__(self) -> None:
        self.shape = []

    @cached_property
    def tokenise(self) -> Tokenise:
        assert self.files is not None
        return Tokenise(self.files)

    @classmethod
    def fit(cls, task: Task, backbone: str | None, context: Context) -> Encoder:
        if backbone is not None and not is_hugging_face(backbone):
            raise InputError(f"the backbone {backbone!r} cannot take text; use a Hugging Face text encoder, as hf:NAME")
        files = tokeniser_files(backbone, context.request.plain_preprocessing) if backbone else None
        return cls(column=task.train.x.headers[0], files=files)

    def read(self, inputs: Any, context: Context) -> NewInputs:
        return read_columns(inputs, [self.column], context.request, context.notes)

    def prepare(self, samples: DomainDataset, context: Context) -> DomainDataset:
        texts, rows = samples.x[self.column].texts(), samples.positions.tolist()
        if self.files is None:
            return samples.with_inputs(texts, list)
        if empty := sorted(row for row in rows if not texts[row].strip()):
            context.notes.append(f"{len(empty)} text(s) are empty, starting with the rows {empty[:5]}")
        limit = self.tokenise.limit
        if limit and (cut := sum(length > limit for length in self.tokenise.lengths([texts[row] for row in rows]))):
            context.notes.append(f"{cut} text(s) are cut to the {limit} tokens that the backbone takes")
        return samples.with_inputs(texts, self.tokenise)

    def preprocess(self, inputs: Any, context: Context) -> Any:
        return self.tokenise(inputs)

    def for_export(self) -> dict[str, Any]:
        steps = {"kind": self.kind, "column": self.column, "max_tokens": self.tokenise.limit}
        steps |= {"prompt": self.tokenise.recipe.prompt, "lowercase": self.tokenise.recipe.lowercase}
        if not hasattr(self.tokenise.tokeniser, "backend_tokenizer"):  # It is in Python, so only transformers runs it.
            return {"preprocessing": steps, "tokenizer_files": self.files}
        return {"preprocessing": steps, "tokenizer": self.tokenise.as_json()}

    def graph(self, model: nn.Module, normalisation: dict[str, Any], source: Any) -> Exportable:
        graph = super().graph(_TakingTokens(model).eval(), normalisation, source)
        return replace(graph, axes={name: free | {1: "tokens"} for name, free in graph.axes.items()})

    def made_up(self, size: int, tokens: int, normalisation: dict[str, Any]) -> dict[str, Tensor]:
        """The texts differ in length, so that some are padded."""
        tokeniser, tokens = self.tokenise.tokeniser, min(tokens, self.tokenise.limit or tokens)
        ids = torch.randint(tokeniser.vocab_size, (size, tokens), generator=generator_for("export", size))
        mask = torch.arange(tokens) < (tokens - torch.arange(size)[:, None]).clamp(min=1)
        return {"input_ids": ids.masked_fill(~mask, tokeniser.pad_token_id), "attention_mask": mask.long()}
