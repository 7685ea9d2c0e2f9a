import random

import numpy as np
import pytest
import torch

from fastdg import DomainDataset, read_data
from fastdg.data.loading import Loader, Pick
from fastdg.data.sampling import hold_out


def load(data, *batches):
    return list(Loader().load(data, [Pick(torch.tensor(batch)) for batch in batches]))


class Unreadable:
    def __len__(self):
        return 4

    def __getitem__(self, index):
        raise AssertionError("an input was read")


def test_splitting_keeps_one_class_list_and_reads_no_input():
    data = DomainDataset(Unreadable(), ["b", "a", "b", "b"], [10, 10, 2, 2])
    train, test = data.split(test_domains=["2"])
    assert (train.present_domains(), test.present_domains()) == ([10], [2])
    assert test.classes == ["a", "b"]
    assert test.labels.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("test", "train", "message"),
    [
        (["x"], None, "unknown test"),
        (["art"], ["art"], "both"),
        (["art", "photo", "sketch"], None, "no domain is left"),
    ],
)
def test_bad_domains_are_refused_with_the_list(data, test, train, message):
    with pytest.raises(ValueError, match=f"{message}.*art, photo, sketch"):
        data.split(test, train)


@pytest.mark.parametrize("labels", [[0, 1], np.eye(4, dtype=int), [0.0, 1.0, 0.5, 1.0], ["a", None, "b", "a"]])
def test_bad_labels_are_refused_by_name(labels):
    with pytest.raises((TypeError, ValueError), match="labels"):
        DomainDataset(Unreadable(), labels, [0, 0, 1, 1])


@pytest.mark.parametrize("kind", ["tensor", "float64", "big-endian", "memmap", "dataset"])
def test_every_kind_of_source_loads_alike(arrays, tmp_path, kind):
    x = torch.from_numpy(arrays["x"])
    np.save(tmp_path / "x.npy", arrays["x"])
    source = {
        "tensor": x,
        "float64": arrays["x"].astype(np.float64),
        "big-endian": arrays["x"].astype(">f4"),
        "memmap": np.load(tmp_path / "x.npy", mmap_mode="r"),
        "dataset": torch.utils.data.TensorDataset(x, torch.zeros(len(x))),
    }[kind]
    _, test = DomainDataset(source, arrays["y"], arrays["domain"]).split(["photo"])
    first, second = load(test, [5, 0, 5], [7])
    torch.testing.assert_close(first, x[[65, 60, 65]], rtol=0, atol=0)
    torch.testing.assert_close(second, x[[67]], rtol=0, atol=0)
    (mixed,) = Loader().load(test, [Pick(torch.tensor([1, 2]), torch.tensor([-1, 4]), torch.tensor([1, 0.25]))])
    torch.testing.assert_close(mixed, torch.stack([x[61], 0.25 * x[62] + 0.75 * x[64]]))


def test_validation_takes_whole_objects_from_every_class(data):
    train, val = hold_out(data, 0.2, torch.Generator().manual_seed(0))
    assert not set(train.objects.tolist()) & set(val.objects.tolist())
    assert val.labels.bincount().tolist() == [12, 12, 12]
    assert len(train) + len(val) == len(data)


def test_unknown_objects_are_not_one_object(arrays):
    data = DomainDataset(arrays["x"], arrays["y"], arrays["domain"], np.full(180, -1))
    _, val = hold_out(data, 0.1, torch.Generator().manual_seed(0))
    assert (val.labels * 3 + val.domains).bincount().tolist() == [2] * 9


@pytest.mark.parametrize(
    ("test", "train_angles", "test_angles"), [(None, [15, 30, 45, 60, 75], [0, 90]), (["45"], [15, 30, 60, 75], [45])]
)
def test_rotated_digits_tests_on_other_digits(test, train_angles, test_angles):
    task = read_data("rotated-digits", test_domains=test)
    assert (task.train.present_domains(), task.test.present_domains()) == (train_angles, test_angles)
    assert set(task.train.objects.unique(return_counts=True)[1].tolist()) == {len(train_angles)}
    assert not set(task.train.objects.tolist()) & set(task.test.objects.tolist())


@pytest.mark.parametrize(("shape", "loaded"), [((6, 5), (1, 6, 5)), ((6, 5, 3), (3, 6, 5)), ((3, 6, 5), (3, 6, 5))])
def test_npz_images_come_channels_first(tmp_path, shape, loaded):
    np.savez(tmp_path / "d.npz", x=np.zeros((2, *shape), np.uint8), y=[0, 1], domain=[0, 1])
    task = read_data(str(tmp_path / "d.npz"))
    assert load(task.train, [0])[0].shape == (1, *loaded)


class Noisy:
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()])


@pytest.mark.filterwarnings("ignore:.*(worker|fork)")
def test_a_datasets_own_randomness_depends_on_the_batch_and_not_on_the_workers():
    data, picks = DomainDataset(Noisy(), [0] * 6, [0] * 6), [Pick(torch.tensor([1, 5]), seed=s) for s in (1, 2, 3)]
    alone, helped = (torch.cat(list(Loader(workers=workers).load(data, picks))) for workers in (0, 2))
    assert torch.equal(alone, helped) and len(alone[:, 1:].unique()) == 18


def test_dictionaries_keep_their_tokens_and_masks():
    columns = {"ids": torch.arange(8).view(4, 2), "mask": torch.ones(4, 2).bool(), "extra": np.ones((4, 1))}
    rows = [({"ids": [2 * i, 2 * i + 1], "mask": [True, True], "extra": [1.0]}, "label") for i in range(4)]
    for x in (columns, rows):
        (batch,) = load(DomainDataset(x, [0] * 4, [0] * 4), [3, 0])
        assert batch["ids"].tolist() == [[6, 7], [0, 1]]
        assert [value.dtype for value in batch.values()] == [torch.int64, torch.bool, torch.float32]
    with pytest.raises(ValueError, match="pad"):
        load(DomainDataset([{"ids": [1]}, {"ids": [1, 2]}], [0, 0], [0, 0]), [0, 1])


def test_a_folder_of_npy_files_is_memory_mapped(arrays, tmp_path):
    for name, values in arrays.items():
        np.save(tmp_path / f"{name}.npy", values)
    task = read_data(str(tmp_path), test_domains=["photo"])
    assert isinstance(task.train.x, np.memmap) and task.train.objects is not None
    assert torch.equal(load(task.test, [1])[0][0], torch.from_numpy(arrays["x"][61]))
    np.save(tmp_path / "y.npy", arrays["y"].astype(object))
    with pytest.raises(ValueError, match=r"read y .*pickle"):
        read_data(str(tmp_path))
