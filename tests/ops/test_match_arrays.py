"""The matchings on NumPy arrays and memory maps."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed as dist

import fastdg

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
LAYOUTS = {"plain": lambda x: x, "reversed": lambda x: x[::-1], "columns reversed": lambda x: x[:, ::-1]}
X = np.random.default_rng(0).normal(size=(60, 5))
LABELS, DOMAINS = np.arange(60, dtype="u4")[::-1] % 2, (np.arange(60) % 3)[::-1]
IDS = torch.tensor(LABELS.tolist()), torch.tensor(DOMAINS.tolist())


@pytest.mark.parametrize("match", [fastdg.match_nearest, fastdg.match_balanced])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", ["f4", ">f8"])
def test_arrays_and_maps_give_the_tensors_table(match, layout, dtype, tmp_path):
    np.save(tmp_path / "x.npy", X.astype(dtype))
    for mode, memory_gib in ((None, None), ("r", None), ("r", 1e-6)):
        x = LAYOUTS[layout](np.load(tmp_path / "x.npy", mmap_mode=mode))
        expected = match(torch.from_numpy(x.astype(dtype[-2:], order="C")), *IDS, memory_gib=memory_gib)
        assert torch.equal(match(x, LABELS, DOMAINS, memory_gib=memory_gib), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_map_is_not_copied_into_memory(layout, tmp_path):
    x = LAYOUTS[layout](np.memmap(tmp_path / "x", "f4", "w+", shape=(60, 2**17)))
    tracemalloc.start()
    fastdg.match_nearest(x, np.arange(60), DOMAINS, memory_gib=0.01)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 2


@pytest.mark.parametrize("match", [fastdg.match_random, fastdg.match_objects])
def test_the_matchings_of_ids_take_arrays(match):
    tables = [match(*ids, generator=torch.Generator().manual_seed(0)) for ids in ((LABELS, DOMAINS), IDS)]
    assert torch.equal(*tables)


@pytest.mark.parametrize("x", [X[::-1], X[:1][::-1], X[:, :1].copy()[:, ::-1]])
def test_neighbours_of_a_reversed_array(x):
    assert fastdg.neighbours(x, x, 1, metric="euclidean")[1][:, 0].tolist() == list(range(len(x)))


@pytest.mark.parametrize("scale", [2.0**123, 2.0**126])
def test_balanced_matching_near_the_largest_float(scale):
    x = X.astype("f4")
    assert torch.equal(fastdg.match_balanced(x * np.float32(scale), *IDS), fastdg.match_balanced(x, *IDS))


@pytest.mark.parametrize("match", [fastdg.match_nearest, fastdg.match_balanced])
def test_a_group_with_little_memory_draws_no_warning(match):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    torch.set_warn_always(True)
    try:
        table = match(X, *IDS, group=dist.group.WORLD, memory_gib=1e-6)
    finally:
        torch.set_warn_always(False)
        dist.destroy_process_group()
    assert torch.equal(table, match(X, *IDS, memory_gib=1e-6))
