"""The steps around a sentence-transformers model: its prompt, its length, its pooling and the layers after that."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import PurePosixPath
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg.models.hub import Files, file_of

STORED = "fastdg_sentence.json"  # among a model's `Files`
# By the older of the two ways to name them, in the order in which they are joined.
POOLINGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
UNCUT = 10**9  # tokens; the model's positions still set a limit
# What a model may ask of its tokeniser. Padding is masked, so how it is done changes nothing.
FOLLOWED = {"max_length", "truncation", "add_special_tokens", "padding", "padding_side", "pad_to_multiple_of"}
ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Mish", "Softplus")


@dataclass(frozen=True)
class Recipe:
    """The default is that of a plain encoder: the mean of its tokens."""

    prompt: str = ""
    lowercase: bool = False
    max_tokens: int | None = None
    poolings: list[str] = field(default_factory=lambda: ["mean"])
    skipped: int = 0  # leading tokens, of the prompt, that are not pooled
    layers: list[dict[str, Any]] = field(default_factory=list)  # each one's `kind`, `path` and settings
    width: int | None = None  # to which the embedding is cut
    special_tokens: bool = True

    @staticmethod
    def among(files: Files) -> "Recipe":
        return Recipe(**json.loads(files.get(STORED, "{}")))

    def as_files(self) -> Files:
        values = asdict(self)
        if self.special_tokens:  # These files are digested, to find cached features and to resume a run.
            del values["special_tokens"]
        return {STORED: json.dumps(values)}

    def worded(self, text: str) -> str:
        return (self.prompt + text).lower() if self.lowercase else self.prompt + text


def recipe_of(name: str, tokeniser: Any) -> Recipe | None:
    """None unless it is a sentence-transformers model. `tokeniser()` gives its tokeniser."""

    def read(*parts: str) -> Any:
        file = file_of(name, str(PurePosixPath(*parts)))
        return json.loads(file.read_bytes()) if file else {}

    if not (modules := read("modules.json")):
        return None
    whole, first = read("config_sentence_transformers.json"), read("sentence_bert_config.json")
    if whole.get("model_type", "SentenceTransformer") != "SentenceTransformer":  # such as a cross-encoder
        return None
    kinds = [module["type"].rpartition(".")[2] for module in modules]
    own_code = any(not module["type"].startswith("sentence_transformers.") for module in modules)
    if own_code or kinds[:2] != ["Transformer", "Pooling"] or {*kinds[2:]} - {"Dense", "Normalize", "Dropout"}:
        raise InputError(f"its modules are {', '.join(kinds)}; fastdg knows Transformer, Pooling, Dense and Normalize")
    pooling = read(modules[1]["path"], "config.json")
    modes = pooling.get("pooling_mode") or [
        mode for key, mode in POOLINGS.items() if pooling.get(f"pooling_mode_{key}")
    ]
    modes = [modes] if isinstance(modes, str) else modes or ["mean"]
    if unknown := {*modes} - {*POOLINGS.values()}:
        raise InputError(f"its pooling {min(unknown)!r} is unknown")
    prompt, skipped = (whole.get("prompts") or {}).get(whole.get("default_prompt_name")) or "", 0
    lowercase, (length, special) = bool(first.get("do_lower_case")), _tokenising(first)
    if prompt and not pooling.get("include_prompt", True):
        tokens = (own := tokeniser())(prompt.lower() if lowercase else prompt, add_special_tokens=special)["input_ids"]
        skipped = len(tokens) - (tokens[-1] in own.all_special_ids)
    layers = [
        (read(module["path"], "config.json") if kind == "Dense" else {}) | {"kind": kind, "path": module["path"]}
        for module, kind in zip(modules[2:], kinds[2:], strict=True)
        if kind != "Dropout"
    ]
    return Recipe(prompt, lowercase, length, modes, skipped, layers, whole.get("truncate_dim"), special)


def _tokenising(settings: dict[str, Any]) -> tuple[int | None, bool]:
    """The most tokens, and whether special ones are added. What a call is given overrides the tokeniser's own."""
    given = settings.get("processing_kwargs") or {}
    call = (given.get("text") or {}) | (given.get("common") or {})
    if unknown := sorted(key for key in call.keys() - FOLLOWED if not key.startswith("return_")):
        raise InputError(f"its processing_kwargs set {', '.join(unknown)}, which fastdg cannot follow")
    if "message" in (settings.get("modality_config") or {}):
        raise InputError("it puts each text into a chat template, which fastdg cannot follow")
    own = settings.get("processor_kwargs") or settings.get("tokenizer_args") or {}
    length = call.get("max_length") or own.get("model_max_length") or settings.get("max_seq_length")
    is_uncut = call.get("truncation") in (False, "do_not_truncate")
    return UNCUT if is_uncut else length, call.get("add_special_tokens", True)


class Pooling(nn.Module):
    """A batch's tokens `[n, tokens, width]`, which are padded on the right, to one embedding each."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.recipe = recipe
        self.layers = nn.Sequential(*(_Dense(one) if one["kind"] == "Dense" else _Unit() for one in recipe.layers))

    def load_pretrained(self, name: str) -> None:
        for layer, settings in zip(self.layers, self.recipe.layers, strict=True):
            if not isinstance(layer, _Dense):
                continue
            if file := file_of(name, f"{settings['path']}/model.safetensors"):
                layer.load_state_dict(load_file(file))
            elif file := file_of(name, f"{settings['path']}/pytorch_model.bin"):
                layer.load_state_dict(torch.load(file, "cpu", weights_only=True))
            else:
                raise InputError(f"it has no weights in {settings['path']}")

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        places = mask.cumsum(1).unsqueeze(-1)  # from 1
        kept = mask.unsqueeze(-1) * (places > self.recipe.skipped)
        pooled = torch.cat([_pooled(mode, hidden, kept, places) for mode in self.recipe.poolings], 1)
        embedding: Tensor = self.layers(pooled.to(hidden.dtype))
        return embedding[:, : self.recipe.width]


def _pooled(mode: str, hidden: Tensor, kept: Tensor, places: Tensor) -> Tensor:
    """Zeros for a text of which no token is kept."""
    count = kept.sum(1, keepdim=True)
    if mode == "max":
        return hidden.masked_fill(kept == 0, torch.finfo(hidden.dtype).min).amax(1) * (count[:, 0] > 0)
    if mode in ("cls", "lasttoken"):
        kept = kept * (kept.cumsum(1) == (1 if mode == "cls" else count))
    weights = (kept * places if mode == "weightedmean" else kept).float()
    total = weights.sum(1).clamp(min=1)
    return (hidden * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)


class _Dense(nn.Module):
    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        sizes = settings["in_features"], settings["out_features"]
        activation = settings.get("activation_function", "torch.nn.Tanh")
        if not activation.startswith("torch.") or (short := activation.rpartition(".")[2]) not in ACTIVATIONS:
            raise InputError(f"its dense layer's activation {activation} is none of {', '.join(ACTIVATIONS)}")
        self.linear, self.activation = nn.Linear(*sizes, bias=settings.get("bias", True)), getattr(nn, short)()
        self.residual: nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if sizes[0] == sizes[1] else nn.Linear(*sizes, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.activation(self.linear(x))
        return out if self.residual is None else out + self.residual(x)


class _Unit(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return F.normalize(x, dim=1)
