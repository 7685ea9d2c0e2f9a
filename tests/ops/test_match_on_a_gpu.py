"""What the matchings ask of a GPU: their waits, FAISS's memory, and the choice of back end."""

from functools import cache, partial
from itertools import product
from types import SimpleNamespace

import pytest
import torch
from helpers import randint, randn
from standins import pretend_cuda

import fastdg
from fastdg._shared import _backends
from fastdg.matching import _assign, _prices, balanced, nearest


@pytest.mark.parametrize("classes", [2, 10])
def test_balanced_matching_waits_once_a_domain_whatever_the_classes(classes, counted, device, monkeypatch):
    inputs = randn(1000, 32), randint(classes, 1000, seed=1), randint(5, 1000, seed=2)
    on_gpu = [x.to(device) for x in inputs]
    with counted() as counts:
        table = fastdg.match_balanced(*on_gpu)
    assert len(counts.waits) <= 5 + 5, counts.waits
    monkeypatch.setitem(balanced.BATCH_VALUES, "cpu", 7)  # a class at a time
    assert table.is_cuda and torch.equal(table.cpu(), fastdg.match_balanced(*inputs))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize(("memory_gib", "home"), [(None, "cuda"), (1e-4, "cpu"), (1e-5, "cpu")])
def test_a_large_groups_edges_stay_on_the_device_if_they_fit(memory_gib, home, device, monkeypatch):
    homes, take = set(), _prices._take
    monkeypatch.setattr(_assign, "SMALL", 400)
    monkeypatch.setattr(
        _prices, "_take", lambda *tensors: homes.update(x.device.type for x in tensors) or take(*tensors)
    )
    inputs = [x.to(device) for x in (randn(200, 8), torch.zeros(200).long(), torch.arange(200) % 2)]
    first, second = (fastdg.match_balanced(*inputs, backend="torch", memory_gib=memory_gib).cpu() for _ in range(2))
    assert homes == {home} and torch.equal(first, second) and len(first.unique()) == 200


MATCHINGS = {
    "nearest": lambda x, labels, domains: fastdg.match_nearest(x, labels, domains, backend="torch"),
    "balanced": lambda x, labels, domains: fastdg.match_balanced(x, labels, domains, backend="torch"),
    "random": lambda x, labels, domains: fastdg.match_random(labels, domains, generator=torch.Generator()),
    "objects": lambda x, labels, domains: fastdg.match_objects(labels, domains),
}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("name", MATCHINGS)
def test_ids_may_be_on_any_device(name, device):
    inputs = randn(60, 4), randint(3, 60, seed=1), randint(3, 60, seed=2)
    expected = MATCHINGS[name](*inputs)
    expected_rows = fastdg.take_rows(expected, *inputs[:2])
    for places in product(("cpu", device), repeat=3):
        x, labels, domains = (one.to(place) for one, place in zip(inputs, places, strict=True))
        table = MATCHINGS[name](x, labels, domains)
        assert table.device == (x if name in ("nearest", "balanced") else labels).device
        assert torch.equal(table.cpu(), expected)
        rows = fastdg.take_rows(table.to(domains.device), x, labels)
        assert all(a.device == x.device and torch.equal(a.cpu(), b) for a, b in zip(rows, expected_rows, strict=True))


@pytest.fixture
def gpu_faiss(counted, monkeypatch):
    """FAISS's CPU indexes under the GPU ones' names. Gives what was asked of them and of torch's cache, in order."""
    faiss = pytest.importorskip("faiss")
    from fastdg.matching import _faiss

    log = SimpleNamespace(events=[], search_bytes=[])

    def resources():
        log.events.append("allocate")
        return SimpleNamespace(setTempMemory=lambda size: None, setDefaultStream=lambda device, stream: None)

    def flat(kind, resources, width, config):
        log.events.append("allocate")
        return kind(width)

    class IVF(faiss.IndexIVFFlat):
        def __init__(self, resources, quantizer, width, cells, metric, config):
            log.events.append("allocate")
            super().__init__(quantizer, width, cells, metric)

        def search_c(self, count, *others):
            log.search_bytes.append(count * self.nprobe * self.d * 4)  # what gpu/impl/IVFFlat.cu allocates
            super().search_c(count, *others)

    names = {
        "StandardGpuResources": resources,
        "GpuIndexFlatConfig": SimpleNamespace,
        "GpuIndexIVFFlatConfig": SimpleNamespace,
        "GpuIndexFlatL2": partial(flat, faiss.IndexFlatL2),
        "GpuIndexFlatIP": partial(flat, faiss.IndexFlatIP),
        "GpuIndexIVFFlat": IVF,
        "cast_integer_to_cudastream_t": int,
        "get_num_gpus": lambda: 1,
    }
    for name, value in names.items():
        monkeypatch.setattr(faiss, name, value, raising=False)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: log.events.append("release"))
    monkeypatch.setattr(_faiss, "_resources", cache(_faiss._resources.__wrapped__))
    monkeypatch.setattr(_backends, "why_not", cache(_backends.why_not.__wrapped__))
    return log


def two_domains(count, device):
    return [x.to(device) for x in (randn(count, 16), torch.zeros(count).long(), torch.arange(count) % 2)]


def test_an_ivf_search_fits_in_faisss_scratch_memory(gpu_faiss, device, monkeypatch):
    monkeypatch.setattr("fastdg.matching._ivf.SMALLEST", 500)
    monkeypatch.setattr("fastdg.matching._faiss._GPU_SCRATCH", scratch := 1 << 16)
    inputs = two_domains(2000, device)
    table = fastdg.match_nearest(*inputs, approximate=True, backend="faiss")
    assert scratch / 8 < max(gpu_faiss.search_bytes) <= scratch / 2
    assert (table == fastdg.match_nearest(*inputs, backend="torch"))[:, 1].float().mean() > 0.93


def test_neighbours_on_faiss_takes_keys_from_the_host(gpu_faiss, device):
    queries, keys = randn(20, 16), randn(90, 16, seed=1)
    indices = fastdg.neighbours(queries.to(device), keys.numpy(), 3, backend="faiss")[1]
    assert indices.is_cuda and torch.equal(indices.cpu(), fastdg.reference.neighbours(queries, keys, 3)[1])


def test_torchs_cache_is_released_before_faiss_allocates(gpu_faiss, device):
    for _ in range(2):  # The second call finds FAISS's resources already made.
        gpu_faiss.events.clear()
        fastdg.match_nearest(*two_domains(60, device), backend="faiss")
        assert gpu_faiss.events[:2] == ["release", "allocate"]


@pytest.mark.parametrize(
    ("card", "pairs", "options", "backend"),
    [
        ({}, 100, {}, "triton"),
        ({"major": 7}, 100, {}, "faiss"),
        ({"major": 7}, 10_000, {}, "torch"),
        ({"total_memory": 4000}, 100, {}, "faiss"),
        ({"total_memory": 4000}, 100, {"memory_gib": 1}, "triton"),
    ],
)
def test_auto_takes_faiss_only_for_large_searches_that_triton_cannot_serve(
    card, pairs, options, backend, gpu_faiss, device, monkeypatch
):
    pytest.importorskip("triton")
    monkeypatch.setattr(nearest, "FAISS_PAIRS", pairs)
    for name, value in card.items():
        monkeypatch.setattr(pretend_cuda.card.properties, name, value)
    fastdg.match_nearest(*two_domains(60, device), **options)
    assert _backends.used["match_nearest"] == backend
