"""LISA's choice of whom to mix with (Yao and others, arXiv 2201.00299)."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from fastdg._shared import _checks, _private
from fastdg._shared._numeric import sent
from fastdg._shared._tensors import is_traced

STRATEGIES = ("intra_label", "intra_domain")


def lisa_partners(
    labels: Tensor,
    domains: Tensor,
    strategy: str,
    *,
    anchors: Tensor | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """For each of `anchors` (by default every sample), a uniform draw among its possible partners; -1 if it has none.

    They are the samples of its label in other domains (`"intra_label"`), or of its domain with other labels
    (`"intra_domain"`). With `anchors`, the grouping is kept while these two tensors live unchanged, so that later
    calls take time in the number of anchors alone.

    >>> lisa_partners(torch.tensor([0, 0, 1]), torch.tensor([0, 1, 1]), "intra_label")
    tensor([ 1,  0, -1])
    """
    labels = _checks.ids("labels", labels, convert=False)
    domains = _checks.ids("domains", domains, labels, convert=False)
    _checks.one_of("strategy", strategy, STRATEGIES)
    if anchors is None:
        return Partners(labels, domains, strategy).draw(torch.arange(len(labels), device=labels.device), generator)
    anchors = _checks.ids("anchors", anchors)
    _checks.same_device("anchors", anchors, labels)
    count = labels.shape[0]
    stray = _checks.first_stray(anchors, lambda i: (i < 0) | (i >= count), "lisa_partners: an anchor is out of range")
    if stray is not None:
        raise IndexError(f"anchors holds the index {stray}, but there are {count} samples")
    return _kept(labels, domains, strategy).draw(anchors, generator)


class Partners:
    """The samples sorted so that each one's possible partners are a range with one gap: its own group."""

    def __init__(self, labels: Tensor, domains: Tensor, strategy: str) -> None:
        shared, differing = (labels, domains) if strategy == "intra_label" else (domains, labels)
        shared, differing = shared.long(), differing.long()
        # Sorts and searches only: the size of what `unique` returns would have to be waited for.
        order = differing.argsort(stable=True)
        self.shared, by_shared = shared[order].sort(stable=True)
        self.order = order[by_shared]
        differing = differing[self.order]
        self.groups = ((self.shared != self.shared.roll(1)) | (differing != differing.roll(1))).cumsum(0)
        self.places = self.order.scatter(0, self.order, torch.arange(len(order), device=order.device))

    def draw(self, anchors: Tensor, generator: torch.Generator | None) -> Tensor:
        places = self.places[anchors]
        (start, size), (gap, gap_size) = _run_around(self.shared, places), _run_around(self.groups, places)
        choices = size - gap_size
        device = anchors.device if generator is None else generator.device
        luck = sent(torch.randint(1 << 62, anchors.shape, generator=generator, device=device), anchors.device)
        place = start + luck % choices.clamp(min=1)
        place = torch.where(place < gap, place, place + gap_size)
        return torch.where(choices > 0, self.order[place * (choices > 0)], -1)


def _run_around(ascending: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """The start and the length of the run of equal values that holds each place."""
    values = ascending[places]
    start = torch.searchsorted(ascending, values)
    return start, torch.searchsorted(ascending, values, right=True) - start


_groupings = WeakIdKeyDictionary()  # labels -> domains -> strategy -> the tensors' stamps, their Partners, any copies


def _kept(labels: Tensor, domains: Tensor, strategy: str) -> Partners:
    # These have no version that would show a change.
    if is_traced(labels, domains) or labels.is_inference() or domains.is_inference():
        return Partners(labels, domains, strategy)
    stamps = [(_private.writes_to(x), x.data_ptr(), len(x)) for x in (labels, domains)]
    known = _groupings.setdefault(labels, WeakIdKeyDictionary()).setdefault(domains, {})
    # NumPy writes without raising the version, so what shares its memory is compared with a copy.
    shared = [x for x in (labels, domains) if x.is_cpu and not x.untyped_storage().resizable()]
    stamps.append((len(shared), 0, 0))
    if strategy not in known or known[strategy][0] != stamps or not all(map(torch.equal, shared, known[strategy][2])):
        known[strategy] = stamps, Partners(labels, domains, strategy), [x.clone() for x in shared]
    partners: Partners = known[strategy][1]
    return partners
