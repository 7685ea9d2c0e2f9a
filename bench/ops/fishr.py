"""Fishr's penalty, forward plus backward, beside a gradient for each sample."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.timing.rows import Problem, Row, same_loss, with_backward
from fastdg.methods.fishr import disagreement, gradient_variances

DOMAINS = 5


def problem(device: str, tiny: bool) -> Problem:
    each, width, classes = (4, 8, 3) if tiny else (32, 2048, 345)
    features, head = torch.randn(DOMAINS * each, width, device=device), torch.randn(width, classes, device=device)
    targets = F.one_hot(torch.randint(classes, (len(features),), device=device), classes)

    def penalty(features: Tensor, closed: bool) -> Tensor:
        errors, inputs = ((features @ head / width**0.5).softmax(1) - targets).chunk(DOMAINS), features.chunk(DOMAINS)
        if closed:
            variances = gradient_variances(errors, inputs)
        else:
            slopes = (error[:, :, None] * x[:, None] for error, x in zip(errors, inputs, strict=True))
            variances = torch.stack([(slope - slope.mean(0)).square().mean(0) for slope in slopes])
        return disagreement(variances)

    return Problem(
        shape=f"{DOMAINS} x {each} x {width:,}, {classes} classes, float32",
        ours=with_backward(penalty, features, True),
        baselines={"a gradient for each sample": with_backward(penalty, features, False)},
        verify=same_loss,
    )


ROWS = [Row("fishr", "cpu", "5x32x2048", problem, {"a gradient for each sample": 40})]
