"""All of MatchDG in Hugging Face's `Trainer`, on three noisy views of digits. Needs `transformers[torch]`."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import TensorDataset, default_collate
from transformers import Trainer, TrainerCallback, TrainingArguments

import fastdg

torch.manual_seed(0)
pixels, digits = (torch.tensor(array[:500]) for array in load_digits(return_X_y=True))
views = [pixels.float() / 16 + 0.2 * torch.randn(64) + 0.1 * torch.randn(500, 64) for _ in range(4)]
x, labels, domains = torch.cat(views[:3]), digits.repeat(3), torch.arange(1500) // 500
featurizer, head = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32)), nn.Linear(32, 10)
encoder, table = copy.deepcopy(featurizer), fastdg.match_random(labels, domains)


class Contrastive(Trainer):
    def compute_loss(self, model: Any, inputs: Any, *others: Any, **more: Any) -> Tensor:
        return fastdg.match_infonce(model(inputs["rows"]), inputs["y"], mask=inputs["mask"])


class Rematch(TrainerCallback):
    @torch.no_grad()
    def on_epoch_end(self, args: TrainingArguments, *others: Any, **more: Any) -> None:
        table[:] = fastdg.match_nearest(F.normalize(encoder(x.to(args.device))), labels, domains).cpu()


class Network(fastdg.Classifier):
    """On several GPUs the trainer wraps the model, and only its forward pass is shared among them."""

    def forward(self, x: Tensor) -> Any:
        return (features := self.featurizer(x)), self.head(features)


class Matched(Trainer):
    def compute_loss(self, model: Any, inputs: Any, *others: Any, **more: Any) -> Tensor:
        (features, logits), mask = model(inputs["rows"]), inputs["mask"]
        loss = F.cross_entropy(logits[mask], inputs["y"][:, None].expand_as(mask)[mask])
        return loss + 0.05 * self.state.global_step / self.state.max_steps * fastdg.match_distance(features, mask=mask)


def load(places: list[int]) -> dict[str, Tensor]:
    """The data set is only the rows' numbers, so each batch comes from the latest table."""
    rows = fastdg.MatchedRows(TensorDataset(x, labels), table[places])
    return dict(zip(("rows", "y", "mask"), default_collate([rows[i] for i in range(len(rows))]), strict=True))


def train(kind: type[Trainer], model: nn.Module, epochs: int, *callbacks: TrainerCallback) -> None:
    args = TrainingArguments(
        "trainer_output",
        num_train_epochs=epochs,
        per_device_train_batch_size=16,
        learning_rate=3e-3,
        remove_unused_columns=False,
        save_strategy="no",
        report_to="none",
    )
    kind(model, args, load, list(range(len(table))), callbacks=list(callbacks)).train()


train(Contrastive, encoder, 3, Rematch())
train(Matched, model := Network(featurizer, head), 8)
accuracy = (model.cpu()(views[3])[1].argmax(1) == digits).float().mean()
print(f"accuracy on the unseen view: {accuracy:.1%}")
