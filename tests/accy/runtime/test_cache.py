import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import accy
from accy import kernel as k
from accy.runtime.cache import ENTRIES_PER_FOLDER, cache_folder, cached

KEY = "text", "processor", "toolchain"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_code_is_built_once():
    assert cached(*KEY, lambda: b"first") == b"first"
    assert cached(*KEY, lambda: b"second") == b"first"


@pytest.mark.parametrize(
    "other",
    [
        ("other", "processor", "toolchain"),
        ("text", "other", "toolchain"),
        ("text", "processor", "other"),
        ("text", "processortool", "chain"),
    ],
)
def test_each_part_of_the_key_counts(other):
    cached(*KEY, lambda: b"first")
    assert cached(*other, lambda: b"second") == b"second"


@pytest.mark.parametrize(
    "damage",
    [lambda entry: b"", lambda entry: entry[:-1], lambda entry: entry[:-1] + b"?", bytes.upper],
)
def test_a_damaged_entry_is_replaced(folder, damage):
    cached(*KEY, lambda: b"first")
    (path,) = entries(folder)
    path.write_bytes(damage(path.read_bytes()))
    assert cached(*KEY, lambda: b"second") == b"second"
    assert cached(*KEY, lambda: b"third") == b"second"


def test_an_entry_under_another_name_is_ignored(folder):
    cached(*KEY, lambda: b"first")
    (first,) = entries(folder)
    cached("other", *KEY[1:], lambda: b"other")
    (other,) = set(entries(folder)) - {first}
    other.replace(first)
    assert cached(*KEY, lambda: b"second") == b"second"


def test_a_folder_that_cannot_be_made_is_done_without(folder):
    folder.write_text("in the way")
    assert cached(*KEY, lambda: b"first") == b"first"
    assert folder.read_text() == "in the way"


def test_writers_at_once_leave_one_whole_entry(folder):
    code = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: cached(*KEY, lambda: code), range(16))) == {code}
    assert len(entries(folder)) == 1


def test_a_full_folder_drops_its_oldest_entries_and_nothing_else(folder):
    cached(*KEY, lambda: b"first")
    (newest,) = entries(folder)
    newest.unlink()
    notes = newest.with_name("notes.txt")
    older = [newest.with_name(f"{age:062x}") for age in range(ENTRIES_PER_FOLDER)]
    for seconds, path in enumerate([notes, *older]):
        path.touch()
        os.utime(path, (seconds, seconds))
    cached(*KEY, lambda: b"first")
    kept = set(entries(folder))
    assert {notes, newest, older[-1]} <= kept
    assert older[0] not in kept


def test_the_default_is_in_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.delenv("ACCY_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "accy"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache_folder() == Path.home() / ".cache" / "accy"


def test_the_cpu_device_reuses_its_objects(folder):
    kernel = k.define()(lambda: k.fence())
    accy.device("cpu").load(kernel)
    written = {path: path.stat().st_ino for path in entries(folder)}
    accy.device("cpu").load(kernel)
    assert written
    assert written == {path: path.stat().st_ino for path in entries(folder)}
