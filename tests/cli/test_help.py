"""The help that the cache keeps."""

import os

import pytest

from fastdg.cli import cached_help


@pytest.fixture
def source(tmp_path, monkeypatch):
    (file := tmp_path / "package/cli/help.py").parent.mkdir(parents=True)
    file.touch()
    monkeypatch.setattr(cached_help, "__file__", str(file))
    return file


def said(text):
    return cached_help.help_of("train", lambda: print(text))


def test_it_is_made_again_only_after_a_change_of_the_source_or_damage(source, cache_folder):
    assert [said("first"), said("second")] == ["first", "first"]
    os.utime(source, (1, 1))
    assert [said("third"), said("fourth")] == ["third", "third"]
    (kept,) = cache_folder.rglob("*.txt")
    kept.write_bytes(kept.read_bytes()[:3])
    assert said("fifth") == "fifth"


def test_it_needs_no_cache(source, monkeypatch):
    monkeypatch.setenv("FASTDG_CACHE_DIR", str(source / "below a file"))
    assert [said("first"), said("second")] == ["first", "second"]
