import os

import pytest

from strida.kernel import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDA_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_entries_are_private_and_whole(folder):
    cache.write("a1", b"code")
    assert (cache.read("a1"), cache.read("a2")) == (b"code", None)
    assert [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())] == [0o700, 0o600]


def test_an_entry_under_another_name_is_not_used(folder):
    cache.write("a1", b"code")
    (folder / "a1.kernel").rename(folder / "a2.kernel")
    assert cache.read("a2") is None


def test_an_entry_that_others_could_write_is_not_used(folder):
    cache.write("a1", b"code")
    (folder / "a1.kernel").chmod(0o666)
    assert cache.read("a1") is None


def test_what_was_unused_for_longest_is_removed_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 3500)
    for age, key in enumerate(["1", "2", "3", "4"]):
        cache.write(key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (age, age))
    (folder / "notes.txt").write_bytes(bytes(10_000))
    cache.read("1")
    cache.write("0", bytes(1000))
    kept = sorted(path.name for path in folder.iterdir())
    assert kept == ["0.kernel", "1.kernel", "4.kernel", "notes.txt"]
