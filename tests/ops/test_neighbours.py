import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import need, randint, randn

import fastdg
from fastdg import reference
from fastdg._shared import _backends
from fastdg.matching import _dense, k_nearest

each_backend = pytest.mark.parametrize("backend", _backends.SERVES["neighbours"])
each_metric = pytest.mark.parametrize("metric", ["cosine", "euclidean"])

KINDS = {
    "gaussian": lambda x: x,
    "far from the origin": lambda x: x + 1000,
    "whole numbers": lambda x: x[:, :3].round(),
    "tenths": lambda x: (x > 1) * 0.1,
    "copies": lambda x: x[randint(4, len(x))],
    "zeros": lambda x: x * (x[:, :1] > 0),
    "only zeros": lambda x: x * 0,
    "tight clusters": lambda x: 1e-4 * x + 10 * x[randint(2, len(x))],
    "an outlier": lambda x: torch.cat([x[:1] * 1e20, x[1:]]),
    "huge": lambda x: x.double() * 1e120,
    "tiny": lambda x: x.double() * 1e-120,
    "float16": lambda x: x.half(),
    "bfloat16 by columns": lambda x: x.bfloat16().T.contiguous().T,
}


def assert_like_reference(queries, keys, k, backend="auto", device="cpu", **options):
    there = queries.to(device)
    distances, indices = fastdg.neighbours(
        there, there if keys is queries else keys.to(device), k, backend=backend, **options
    )
    true_distances, true_indices = reference.neighbours(queries, keys, k, **options)
    assert torch.equal(indices.cpu(), true_indices)
    assert distances.dtype == (torch.float64 if torch.float64 in (queries.dtype, keys.dtype) else torch.float32)
    torch.testing.assert_close(distances.cpu(), true_distances.to(distances.dtype), rtol=1e-6, atol=0)


def test_the_reference_is_the_usual_formula():
    q, c = randn(9, 5).double(), randn(30, 5, seed=1).double()
    cosine, euclidean = 1 - F.normalize(q) @ F.normalize(c).T, torch.cdist(q, c)
    for metric, every in {"cosine": cosine, "euclidean": euclidean, "sqeuclidean": euclidean**2}.items():
        torch.testing.assert_close(reference.neighbours(q, c, 4, metric=metric), tuple(every.topk(4, largest=False)))


@each_backend
@each_metric
@pytest.mark.parametrize("kind", KINDS)
def test_awkward_values(kind, metric, backend, device):
    x, device = KINDS[kind](randn(90 if backend == "triton" else 230, 19)), need(backend, device)
    assert_like_reference(x[:37], x[20:], 5, backend, device, metric=metric)
    if backend != "triton":  # The interpreter is slow.
        assert_like_reference(x, x, 3, backend, device, metric=metric, exclude_self=True)


@each_backend
def test_random_shapes_and_blocks(backend, device, monkeypatch):
    luck, device = np.random.default_rng(0), need(backend, device)
    monkeypatch.setattr(_dense, "TILE_KEYS", 50)
    for seed in range(5 if backend == "triton" else 40):
        count, width, own = int(luck.integers(2, 150)), int(luck.integers(1, 70)), bool(luck.integers(2))
        k = int(luck.integers(1, min(count, 28) if backend == "triton" or seed % 2 else count))
        keys = KINDS[luck.choice(list(KINDS)[:6])](randn(count, width, seed=seed))
        queries = keys if own else randn(int(luck.integers(0, 70)), keys.shape[1], seed=seed + 99).double()
        values = int(luck.choice([40, 1000])) * (width + 16 * k + 80)
        monkeypatch.setattr(k_nearest, "BLOCK_VALUES", {"cpu": values, "cuda": values})
        metric = str(luck.choice(k_nearest.METRICS))
        assert_like_reference(queries, keys, k, backend, device, metric=metric, exclude_self=own)


@each_metric
def test_native_tiles_at_every_vector_width(metric, vector_width, threads):
    x = randn(620, 9)
    x[300:340] = x[0]
    assert_like_reference(x, x, 10, "native", metric=metric, exclude_self=True)
    assert_like_reference(x[:211] + 0.5, x, 45, "native", metric=metric)
    line = torch.arange(400.0).flip(0)[:, None]  # Each key is nearer than all before it.
    assert_like_reference(line[-9:], line, 3, "native", metric=metric)


@pytest.mark.parametrize("k", [11, 200])
def test_triton_takes_any_k(device, k):
    x = randn(200, 40)
    assert_like_reference(x[:9], x, k, "triton", need("triton", device))


@pytest.mark.parametrize("backend", ["torch", "triton", "faiss"])
def test_the_first_scores_settle_ordinary_data_by_themselves(backend, device, monkeypatch):
    """A second search would hide a back end whose shortlists are useless."""
    monkeypatch.delattr(_dense, "without_copies")
    assert_like_reference(randn(50, 40), randn(300, 40, seed=1), 10, backend, need(backend, device))


@each_backend
def test_equals_come_by_index_and_only_the_row_itself_is_excluded(backend, device):
    x = torch.ones(40, 3, device=need(backend, device))
    distances, indices = fastdg.neighbours(x, x, 2, exclude_self=True, backend=backend)
    assert not distances.any() and indices.tolist() == [[1, 2], [0, 2], *[[0, 1]] * 38]
    assert fastdg.neighbours(x, x, 1, backend=backend)[1].tolist() == [[0]] * 40


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8"])
def test_a_read_only_memory_map_is_read_a_block_at_a_time(dtype, tmp_path, monkeypatch):
    x = randn(300, 8).numpy().astype(dtype)
    np.save(tmp_path / "x.npy", x)
    mapped, sizes, search = np.load(tmp_path / "x.npy", mmap_mode="r"), [], k_nearest.search
    monkeypatch.setitem(k_nearest.BLOCK_VALUES, "cpu", 7200)
    monkeypatch.setattr(
        k_nearest, "search", lambda s, how: sizes.extend([len(s.queries), len(s.keys)]) or search(s, how)
    )
    whole = torch.tensor(x.astype(float))
    assert torch.equal(fastdg.neighbours(mapped, mapped, 4)[1], reference.neighbours(whole, whole, 4)[1])
    assert torch.equal(fastdg.neighbours(whole, x[::-1], 4)[1], reference.neighbours(whole, whole.flip(0), 4)[1])
    assert max(sizes) <= 100
    x[[250, 251], 3] = np.nan, np.inf
    with pytest.raises(ValueError, match=r"keys has NaN or infinite values, starting with rows \[250, 251\]"):
        fastdg.neighbours(whole, x, 4)


def test_autocast_changes_nothing():
    x = randn(200, 16).requires_grad_()
    with torch.autocast("cpu"):
        distances, indices = fastdg.neighbours(x, x, 9, backend="torch")
    assert torch.equal(indices, reference.neighbours(x, x, 9)[1]) and not distances.requires_grad


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"k": 0}, ValueError, "k must be from 1 to the number of keys, 6, got 0"),
        ({"k": 7}, ValueError, "6, got 7"),
        ({"k": 6, "exclude_self": True}, ValueError, "other keys, 5, got 6"),
        ({"k": 2.0}, TypeError, "k must be an int"),
        ({"k": True}, TypeError, "k must be an int"),
        ({"keys": randn(0, 3)}, ValueError, "keys, 0, got 2"),
        ({"keys": randn(6, 4)}, ValueError, "equally wide"),
        ({"keys": randn(5, 3), "exclude_self": True}, ValueError, "6 queries and 5 keys"),
        ({"queries": randn(3)}, ValueError, r"queries must have shape \[N, D\]"),
        ({"keys": np.zeros(3)}, ValueError, r"keys must have shape \[N, D\]"),
        ({"keys": np.zeros((6, 3), int)}, TypeError, "keys must be a float16"),
        ({"keys": [[1.0]]}, TypeError, "a tensor or a NumPy array"),
        ({"queries": torch.tensor([[0, 0, 0], [0, torch.nan, 0]])}, ValueError, r"queries has NaN.*\[1\]"),
        ({"keys": randn(6, 3).double() * 1e200}, ValueError, "keys has rows longer than"),
        ({"metric": "l2"}, ValueError, "metric must be one of"),
        ({"backend": "cuda"}, ValueError, "backend must be"),
    ],
)
def test_mistakes_are_named(change, error, words):
    with pytest.raises(error, match=words):
        fastdg.neighbours(**{"queries": randn(6, 3), "keys": randn(6, 3), "k": 2} | change)
