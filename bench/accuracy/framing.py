"""Whether a frozen backbone does better on its makers' centre crop, or on the whole image squeezed to a square."""

import argparse
from pathlib import Path

import numpy as np
import timm
import torch
import transformers
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

DINO, RESNET = "facebook/dinov2-small", "resnet18.a1_in1k"


@torch.no_grad()
def features(name: str, images: list[Image.Image], squeezed: bool) -> np.ndarray:
    """By the makers' own library. Both backbones are resized bicubically."""
    if name == RESNET:
        network = timm.create_model(name, pretrained=True, num_classes=0).eval()
        config = timm.data.resolve_model_data_config(network)
        steps = timm.data.create_transform(**config | ({"crop_pct": 1.0, "crop_mode": "squash"} if squeezed else {}))
        return torch.cat([network(steps(image)[None]) for image in images]).numpy()
    model, processor = (
        transformers.AutoModel.from_pretrained(name),
        transformers.AutoImageProcessor.from_pretrained(name),
    )
    options = {"size": {"height": 224, "width": 224}, "do_center_crop": False} if squeezed else {}
    outputs = (model(**processor(image, return_tensors="pt", **options)) for image in images)
    return torch.cat([output.pooler_output for output in outputs]).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of images, as domain/class/file")
    files = sorted(parser.parse_args().folder.glob("*/*/*"))
    images = [Image.open(file).convert("RGB") for file in files]
    domains, labels = (np.array([file.parts[level] for file in files]) for level in (-3, -2))
    head = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    for name in (RESNET, DINO):
        crop, squeeze = (
            cross_val_predict(head, features(name, images, squeezed), labels, groups=domains, cv=LeaveOneGroupOut())
            == labels
            for squeezed in (False, True)
        )
        gain = 100 * (squeeze.astype(float) - crop)
        error = gain.std(ddof=1) / len(gain) ** 0.5
        print(f"{name}: crop {crop.mean():.1%}, squeeze {squeeze.mean():.1%}, {gain.mean():+.1f} ± {error:.1f} points")


if __name__ == "__main__":
    main()
