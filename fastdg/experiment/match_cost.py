"""Whether a balanced match update is cheaper than two epochs. Sizes alone decide, so every run chooses alike."""

import math
from typing import NamedTuple

import torch

from fastdg.data.dataset import DomainDataset
from fastdg.matching._assign import is_small
from fastdg.matching._bundles import bundled
from fastdg.matching._groups import Groups
from fastdg.methods.matchdg.rows import WIDEST_ROW
from fastdg.models.backbones import is_file
from fastdg.models.small import BUILT_IN

SEARCHES = 3.3  # that a large group's assignment takes
# A library's network is not built just to be measured. It counts as one of the cheapest, such as MobileNet or MiniLM.
LIBRARY_WIDTH, OPERATIONS_A_PIXEL, OPERATIONS_A_TEXT = 1024, 1e4, 5e8


class Costs(NamedTuple):
    """Rough seconds for one of each. Only their ratios matter."""

    step: float
    training_operation: float
    search_operation: float
    exact_pair: float  # of a query and a candidate, in small groups
    large_group: float
    large_group_row: float


ON_CPU = Costs(1e-3, 1e-11, 4e-12, exact_pair=4e-8, large_group=1e-2, large_group_row=1e-5)
ON_GPU = Costs(3e-4, 2e-14, 3e-15, exact_pair=8e-9, large_group=3e-2, large_group_row=5e-7)


def is_cheap(data: DomainDataset, backbone: str, shape: list[int], rows_a_step: int, device: torch.device) -> bool:
    if data.strata is None or is_file(backbone):  # Nothing is known of a user's network before it is built.
        return False
    costs, (operations, width) = ON_GPU if device.type == "cuda" else ON_CPU, _network(backbone, shape)
    groups = Groups.of(*bundled(data.strata, data.domains, WIDEST_ROW, torch.tensor(0)))
    update = 0.0
    for queries, candidates in groups.segments[:, [1, 3]].tolist():
        products = 2 * width * queries * candidates * costs.search_operation
        if is_small(queries, candidates):
            update += products + queries * candidates * costs.exact_pair
        else:
            update += SEARCHES * products + costs.large_group + queries * costs.large_group_row
    # With the backward pass, training takes three times the operations.
    epoch = len(groups.table) / rows_a_step * costs.step + 3 * len(data) * operations * costs.training_operation
    return update < 2 * epoch


def _network(backbone: str, shape: list[int]) -> tuple[float, int]:
    """The operations of one sample's forward pass, and the width of its features."""
    if backbone not in BUILT_IN:
        return OPERATIONS_A_PIXEL * math.prod(shape[1:]) if shape else OPERATIONS_A_TEXT, LIBRARY_WIDTH
    from torch.utils.flop_counter import FlopCounterMode

    with torch.random.fork_rng([]), torch.no_grad():
        network = BUILT_IN[backbone](shape).eval()
        with FlopCounterMode(display=False) as counter:
            width = network(torch.zeros(1, *shape)).numel()
    return counter.get_total_flops(), width
