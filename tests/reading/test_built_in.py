import shutil
import urllib.error

import pytest
import torch

from fastdg import read_data


def test_colored_mnist_has_its_splits_noise_and_colours(mnist):
    task = read_data("colored-mnist", data_dir=mnist)
    assert task.defaults["select"] == "worst_group_accuracy" and task.train.domain_names == ["green", "red"]
    for part, size, disagreement in zip(task.parts().values(), (3000, 1000, 2000), (0.2, 0.5, 0.9), strict=True):
        x, red = part.x[part.positions], part.domains == 1
        assert len(part) == size and torch.equal(x.flatten(2).any(2), torch.stack([red, ~red, red & ~red], 1))
        assert (red == part.labels).float().mean() == pytest.approx(disagreement, abs=0.04)
        high = x.amax(1)[:, 14:].flatten(1).any(1)
        assert (high != part.labels).float().mean() == pytest.approx(0.25, abs=0.04)


def test_mnistcolor10_paints_every_hundredth_digit(mnist):
    data = read_data("mnistcolor10", data_dir=mnist, test_domains=["5"]).test
    x = data.x[data.positions]
    assert data.labels.tolist() == list(range(10)) * 6
    assert x[0, :, 4, 10].tolist() == [140, 86, 75] and x[0, :, 0, 0].tolist() == [188, 189, 34]


@pytest.mark.parametrize("name", ["rotated-mnist", "rotated-fashion-mnist"])
def test_rotated_sets_train_on_the_same_digits_and_test_on_others(mnist, name):
    task = read_data(name, data_dir=mnist, train_domains=["30", "45"], digits=50)
    assert (len(task.train), task.test.present_domains()) == (100, [0, 90])
    assert len(task.train.objects.unique()) == 50 and not torch.isin(task.test.objects, task.train.objects).any()
    upright, turned = task.test.x[task.test.positions].chunk(2)
    torch.testing.assert_close(turned, upright.rot90(1, (2, 3)), rtol=0, atol=1e-4)


def test_missing_files_are_downloaded_and_a_failure_or_damage_is_named(mnist, monkeypatch):
    def offline(url, target):
        raise urllib.error.URLError("no network")

    monkeypatch.setattr(torch.hub, "download_url_to_file", offline)
    with pytest.raises(OSError, match=r"no network.*--data-dir"):
        read_data("mnistcolor10", data_dir=mnist / "new")
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda url, to: shutil.copy(mnist / url.split("/")[-1], to))
    assert len(read_data("mnistcolor10", data_dir=mnist / "new").train) == 600
    (path := mnist / "t10k-images-idx3-ubyte").write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="t10k-images"):
        read_data("rotated-mnist", data_dir=mnist)
