"""Augment's reference and its draws against torchvision, whose transforms make up DomainBed's pipeline."""

import pytest
import torch
from helpers import randint
from scipy import stats

from fastdg import reference
from fastdg.augmenting.views import COLUMNS, Strengths, draw_views

transforms = pytest.importorskip("torchvision.transforms")
F = transforms.functional


def by_torchvision(image, view, size):
    top, left, height, width, flip, *amounts, order, grey = view
    x = F.resized_crop(image / 255, int(top), int(left), int(height), int(width), [size, size], antialias=False)
    x = F.hflip(x) if flip else x
    for change in (int(order) // 4**turn % 4 for turn in range(4)):
        x = (F.adjust_brightness, F.adjust_contrast, F.adjust_saturation, F.adjust_hue)[change](x, amounts[change])
    return F.rgb_to_grayscale(x, len(x)) if grey else x


# At 16 px the grid for the contrast's mean is every pixel. torchvision weighs red by 0.2989, and Pillow by our 0.299.
@pytest.mark.parametrize(("channels", "size", "tolerance"), [(3, 16, 2e-4), (1, 16, 1e-9), (3, 75, 1e-2)])
def test_the_reference_gives_torchvisions_pixels(channels, size, tolerance):
    source = randint(256, 30, channels, 21, 26).double()
    views = draw_views(30, 21, 26, Strengths(grey=0.3), torch.Generator().manual_seed(0))
    want = torch.stack([by_torchvision(x, view, size) for x, view in zip(source, views.tolist(), strict=True)])
    torch.testing.assert_close(reference.augment(source, torch.arange(30), views, size), want, rtol=0, atol=tolerance)


# In the second shape, ten attempts often find no crop that fits. In the third they never do.
@pytest.mark.parametrize(("height", "width"), [(256, 256), (20, 33), (50, 7)])
def test_the_draws_are_distributed_as_torchvisions(height, width):
    crop, jitter = transforms.RandomResizedCrop(8, scale=(0.7, 1.0)), transforms.ColorJitter(0.3, 0.3, 0.3, 0.3)
    image, theirs = torch.empty(3, height, width), []
    torch.manual_seed(0)
    for _ in range(1500):
        order, *amounts = jitter.get_params(jitter.brightness, jitter.contrast, jitter.saturation, jitter.hue)
        flip, grey = (
            float(torch.rand(1)) < t.p for t in (transforms.RandomHorizontalFlip(), transforms.RandomGrayscale())
        )
        order = sum(change * 4**turn for turn, change in enumerate(order.tolist()))
        theirs.append([*crop.get_params(image, crop.scale, crop.ratio), flip, *amounts, order, grey])

    def figures(views):
        named = dict(zip(COLUMNS, views.T, strict=True))
        return named | {"area": named["height"] * named["width"], "aspect": named["width"] / named["height"]}

    ours, theirs = figures(draw_views(20000, height, width, Strengths())), figures(torch.tensor(theirs))
    for name in ours:
        assert stats.ks_2samp(ours[name], theirs[name], method="asymp").pvalue > 1e-3, name
    assert set(ours["order"].tolist()) == set(theirs["order"].tolist())
    assert (ours["top"] + ours["height"]).max() <= height and (ours["left"] + ours["width"]).max() <= width
