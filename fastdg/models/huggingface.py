"""Hugging Face encoders of images and of text, as featurizers. Code that comes with a model is never run."""

import inspect
import json
import re
import tempfile
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fastdg._shared._errors import InputError
from fastdg._shared._threads import Lock
from fastdg.models.hub import PREFIX, Files, as_folder, file_of, is_hugging_face, loading, place_of
from fastdg.models.processors import RGB, About, of_timm, probed, stated
from fastdg.models.sentences import STORED, Pooling, Recipe, recipe_of

__all__ = ["Files", "Tokenise", "is_hugging_face", "text_encoder", "tokeniser_files"]

LENGTH_STEP = 16  # tokens; each further shape costs the libraries a plan
NO_LIMIT = 10**6  # A tokeniser that knows of no limit gives a length far above this.
ORDER = "fastdg_channels.json"  # among an image model's `Files`, unless it takes RGB
TOKENISING = Lock()  # Each call sets its padding and truncation in the tokeniser, which threads share.


class ImageNetwork(nn.Module):
    """Normalised pixels to `[n, width]`: the model's own pooled output, else its class token, else its mean token."""

    def __init__(self, model: Any, order: list[int]) -> None:
        super().__init__()
        self.model, self.order = model, order
        resizes = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if resizes else {}
        self.has_class_token = any(name.endswith("cls_token") for name, _ in model.named_parameters())

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[1] == 1:
            x = x.expand(-1, getattr(self.model.config, "num_channels", 3), -1, -1)
        elif self.order != RGB:
            x = torch.stack([x[:, colour] for colour in self.order], 1)
        outputs = self.model(pixel_values=x, return_dict=True, **self.options)
        features: Tensor | None = outputs.get("pooler_output")
        if features is not None:
            return features.flatten(1)
        hidden: Tensor = outputs.last_hidden_state
        if hidden.dim() == 4:
            return hidden.mean((2, 3))
        return hidden[:, 0] if self.has_class_token else hidden.mean(1)


class Tokenise:
    """Strings to a batch of tokens, each cut to `limit` and padded on the right to the longest."""

    def __init__(self, files: Files) -> None:
        # `loading` changes the library's settings for a while, and its lazy imports are not safe in threads.
        with TOKENISING, as_folder(files) as folder, loading("the stored tokeniser", "text") as transformers:
            self.tokeniser = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.tokeniser.padding_side = "right"  # It is not among the files of every kind of tokeniser.
        self.recipe, limit = Recipe.among(files), self.tokeniser.model_max_length
        self.limit: int | None = limit if limit < NO_LIMIT else None

    def __call__(self, texts: str | Sequence[str]) -> dict[str, Tensor]:
        ids = self.ids([texts] if isinstance(texts, str) else texts)
        return self.padded(ids, max(1, *map(len, ids)))  # An empty text may have no token at all.

    def lengths(self, texts: Sequence[str]) -> list[int]:
        """In tokens, before any are cut."""
        blocks = (texts[start : start + 1024] for start in range(0, len(texts), 1024))
        return [len(tokens) for block in blocks for tokens in self._tokens(block, verbose=False)["input_ids"]]

    def ids(self, texts: Sequence[str]) -> list[np.ndarray]:
        """Each text's tokens, cut to `limit` and not padded."""
        options = {"truncation": bool(self.limit), "max_length": self.limit}
        batch = self._tokens(texts, **options, return_attention_mask=False, return_token_type_ids=False)
        return [np.array(tokens, np.int32) for tokens in batch["input_ids"]]

    def padded(self, ids: Sequence[np.ndarray], length: int) -> dict[str, Tensor]:
        """The batch of the texts with these `ids`."""
        mask = np.arange(length) < np.array([len(tokens) for tokens in ids])[:, None]
        tokens = np.full(mask.shape, self.tokeniser.pad_token_id, np.int64)
        tokens[mask] = np.concatenate(ids)
        return {"input_ids": torch.from_numpy(tokens), "attention_mask": torch.from_numpy(mask.astype(np.int64))}

    def as_json(self) -> dict[str, Any]:
        """A `tokenizer.json` that pads, cuts and adds special tokens as a call does."""
        # transformers leaves each call's padding and truncation set in the tokeniser beneath it.
        self._tokens(["a"], padding="longest", truncation=bool(self.limit), max_length=self.limit)
        described: dict[str, Any] = json.loads(self.tokeniser.backend_tokenizer.to_str())
        return described if self.recipe.special_tokens else described | {"post_processor": None}

    def _tokens(self, texts: Sequence[str], **options: Any) -> Any:
        if others := [text for text in texts if not isinstance(text, str)]:
            raise InputError(f"this model takes text, got {type(others[0]).__name__}")
        worded = [self.recipe.worded(str(text)) for text in texts]
        with TOKENISING:
            return self.tokeniser(worded, add_special_tokens=self.recipe.special_tokens, **options)


class TextNetwork(nn.Module):
    """Tokens to `[n, width]`: the last layer, pooled as the recipe says.

    In inference on a CPU, a batch that is mostly padding passes in groups of like lengths.
    """

    collate: Tokenise  # of one from `text_encoder`

    def __init__(self, model: Any, pooling: Pooling) -> None:
        super().__init__()
        self.model, self.pooling, one_token = model, pooling, torch.ones(1, 1, dtype=torch.int64)
        with torch.no_grad():
            self.width: int = self.eval()({"input_ids": one_token, "attention_mask": one_token}).shape[1]

    def forward(self, tokens: Mapping[str, Tensor]) -> Tensor:
        ids, mask = tokens["input_ids"], tokens["attention_mask"]
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        # A GPU would have to be waited for, and a method's hooks on the layers must see a training batch whole.
        if is_traced or not ids.is_cpu or self.training or torch.is_grad_enabled() or 2 * mask.sum() >= mask.numel():
            return self._embedding(ids, mask)
        ends = (mask * torch.arange(1, mask.shape[1] + 1)).amax(1).clamp(min=1)
        lengths, order = (-(-ends // LENGTH_STEP) * LENGTH_STEP).long().sort(stable=True)
        groups = ((order[lengths == length], length) for length in lengths.unique().tolist())
        parts = [self._embedding(ids[rows, :length], mask[rows, :length]) for rows, length in groups]
        return torch.cat(parts)[order.argsort()]

    def _embedding(self, ids: Tensor, mask: Tensor) -> Tensor:
        hidden: Tensor = self.model(input_ids=ids, attention_mask=mask, return_dict=True)[0]
        embedding: Tensor = self.pooling(hidden, mask)
        return embedding


def text_encoder(name: str, pretrained: bool = True) -> TextNetwork:
    """The text encoder with this hub name, or in this folder. Give its `collate` to a `DomainDataset` of strings."""
    name = PREFIX + name.removeprefix(PREFIX)
    encoder = build_encoder(name, describe(name, text=True), text=True, pretrained=pretrained)
    assert isinstance(encoder, TextNetwork)
    encoder.collate = Tokenise(tokeniser_files(name))
    return encoder


def describe(name: str, text: bool, plain: bool = False) -> Files:
    """All that builds the network again, apart from its weights. `plain` is the setting `plain_preprocessing`."""
    with loading(name, "text" if text else "vision") as transformers:
        config = _config(transformers, name, text)
        files = {"config.json": config.to_json_string(use_diff=False)}
        if text and not plain and (recipe := recipe_of(name, lambda: _tokeniser(transformers, name, config))):
            files |= recipe.as_files()
    if not text and not plain and (order := list(image_settings(name).order)) != RGB:
        files[ORDER] = json.dumps(order)
    return files


def tokeniser_files(name: str, plain: bool = False) -> Files:
    described = describe(name, text=True, plain=plain)
    recipe = Recipe.among(described) if STORED in described else None
    with loading(name, "text") as transformers:
        tokeniser = _tokeniser(transformers, name, _config(transformers, name, text=True), recipe)
    with tempfile.TemporaryDirectory() as folder:
        try:
            tokeniser.save_pretrained(folder)
        except Exception as error:  # The tokenizers library raises no narrower kind for a full disk.
            raise OSError(f"cannot write the tokeniser of {name} to {folder}: {error}") from error
        files = sorted(file for file in Path(folder).iterdir() if file.is_file())
        return described | {file.name: file.read_bytes().decode("utf-8", "surrogateescape") for file in files}


def build_encoder(name: str, files: Files, text: bool, pretrained: bool) -> nn.Module:
    """Only pretrained weights are looked for under `name`. The rest comes from `files`."""
    with loading(name, "text" if text else "vision") as transformers:
        values = json.loads(files["config.json"], object_hook=_without_kernels)
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
        has_encoder = text and type(config) in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING  # such as T5's
        kind = transformers.AutoModelForTextEncoding if has_encoder else transformers.AutoModel
        options = {"trust_remote_code": False, "dtype": torch.float32}
        if pretrained:
            # On a GPU, newer releases would otherwise fetch kernels from the hub and run them, at a change of mode.
            options |= {"use_kernels": False, "output_loading_info": True}
            model, report = kind.from_pretrained(place_of(name), config=config, **options)
        else:
            model, report = kind.from_config(config, **options), {"missing_keys": []}
        pooling = Pooling(Recipe.among(files))
        if pretrained:
            pooling.load_pretrained(name)
    # The dense pooler of BERT and ViT belongs to a pretraining task, and many checkpoints have no weights for it.
    pooler_is_optional = "add_pooling_layer" in inspect.signature(type(model)).parameters
    if hasattr(getattr(model, "pooler", None), "dense") and pooler_is_optional:
        model.pooler = None
    unused = ("pooler.", "mask_token")
    if missing := sorted(key for key in report["missing_keys"] if not any(part in key for part in unused)):
        raise InputError(f"{name} lacks {len(missing)} of its encoder's weights, such as {missing[0]}")
    if text:
        return TextNetwork(model, pooling).train()
    return ImageNetwork(model, json.loads(files.get(ORDER, str(RGB)))).train()


def image_settings(name: str, plain: bool = False) -> About:
    return (_image_settings if Path(place_of(name)).is_dir() else _hub_image_settings)(name, plain)


def _image_settings(name: str, plain: bool) -> About:
    with loading(name, "vision") as transformers:
        config, place = _config(transformers, name, text=False), place_of(name)
        if timm := getattr(config, "pretrained_cfg", None):
            return of_timm(timm)
        size = getattr(config, "image_size", 224)
        size = size if isinstance(size, int) else size[0]
        if not (file_of(name, "preprocessor_config.json") or file_of(name, "processor_config.json")):
            return About(size)
        processor = transformers.AutoImageProcessor.from_pretrained(place, trust_remote_code=False)
        return stated(processor, size) if plain else probed(processor)


_hub_image_settings = cache(_image_settings)  # Each look-up is several requests, and every run of a table asks.


def _config(transformers: Any, name: str, text: bool) -> Any:
    """Of a model with two towers, such as CLIP, that of the tower for these inputs."""
    config = transformers.AutoConfig.from_pretrained(place_of(name), trust_remote_code=False)
    config = getattr(config, "text_config" if text else "vision_config", None) or config
    takes = getattr(transformers.MODEL_MAPPING.get(type(config), None), "main_input_name", None)
    if takes and takes != ("input_ids" if text else "pixel_values"):
        what = {"input_ids": "text", "pixel_values": "images"}.get(takes, takes)
        raise InputError(f"it takes {what}, and the data is {'text' if text else 'images'}")
    if config.model_type == "vit_mae":
        config.mask_ratio = 0.0
    if hasattr(config, "use_cache"):
        config.use_cache = False
    config.name_or_path = ""  # Where it came from is no part of what it is.
    return config


def _tokeniser(transformers: Any, name: str, config: Any, recipe: Recipe | None = None) -> Any:
    tokeniser = transformers.AutoTokenizer.from_pretrained(place_of(name), trust_remote_code=False)
    if len(tokeniser) <= len(tokeniser.all_special_tokens):  # What a folder with no tokeniser's files gives.
        raise InputError("it has no tokeniser")
    if tokeniser.pad_token is None:  # as in GPT-2; the mask hides whichever token pads
        tokeniser.pad_token = tokeniser.eos_token or tokeniser.unk_token
    tokeniser.padding_side = "right"
    positions = getattr(config, "max_position_embeddings", None) or -1
    if recipe and recipe.max_tokens:
        tokeniser.model_max_length = recipe.max_tokens
    if 0 < positions < tokeniser.model_max_length:
        # RoBERTa and its kin keep two positions for padding, and only their tokeniser's own limit would say so.
        tokeniser.model_max_length = positions if recipe and config.pad_token_id != 1 else positions - 2
    return tokeniser


def _without_kernels(values: dict[str, Any]) -> dict[str, Any]:
    """A config can name a hub repository as its attention's implementation, which would be fetched and run."""
    return {key: value for key, value in values.items() if not re.search("(attn|experts)_implementation", key)}
