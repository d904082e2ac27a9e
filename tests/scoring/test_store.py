import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from trl_klsts.scoring.rows import Row
from trl_klsts.scoring.store import ScoreStore, cache_folder, key_of


def key(number):
    return key_of(Row(np.array([1, 2, number], dtype=np.int32), 1))


def filled(folder, numbers):
    store = ScoreStore(folder)
    for number in numbers:
        store.add(key(number), np.full(number % 4, -number))
    store.save()
    return store


def test_format_1_still_opens():
    store = ScoreStore(Path(__file__).with_name("reference-v1"))
    assert store.get(key(3)).tolist() == [-3, -3, -3]
    assert cache_folder("root", "model") == Path("root/reference-v1/model")


def test_concurrent_writers_lose_nothing(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: filled(tmp_path, range(start, start + 400)), range(0, 1200, 200)))
    store = ScoreStore(tmp_path)
    assert all(store.get(key(number)).tolist() == [-number] * (number % 4) for number in range(1400))
    assert store.get(key(1400)) is None


def test_damage_is_a_miss_and_is_repaired(tmp_path):
    filled(tmp_path, [7])
    (file,) = tmp_path.iterdir()
    whole = file.read_bytes()
    damaged = [whole[:cut] for cut in range(0, len(whole), 37)]
    damaged += [whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :] for at in range(len(whole))]
    for content in damaged:
        file.write_bytes(content)
        found = ScoreStore(tmp_path).get(key(7))
        assert found is None or found.tolist() == [-7] * 3
    filled(tmp_path, [7])
    assert ScoreStore(tmp_path).get(key(7)).tolist() == [-7] * 3


def test_clearing_the_cache_under_a_running_job(tmp_path):
    store = filled(tmp_path / "cache", [7])
    shutil.rmtree(tmp_path / "cache")
    store.add(key(1), np.ones(1))
    store.save()
    assert store.get(key(7)).tolist() == [-7] * 3
    assert store.get(key(1)).tolist() == [1]


def test_a_folder_that_cannot_be_written_is_reported(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert filled(tmp_path / "file" / "cache", [7]).get(key(7)).tolist() == [-7] * 3
    assert "cannot be written" in caplog.text


def test_scores_that_are_not_finite_are_not_kept(tmp_path):
    store = ScoreStore(tmp_path)
    store.add(key(1), np.array([np.nan]))
    store.save()
    assert ScoreStore(tmp_path).get(key(1)) is None
