import os

import pytest

from tests.data.helpers import assistant, ids, pair, prepare, user, write_jsonl
from tests.tiny import CHAT_TEMPLATE, tiny_pairs, tiny_tokenizer
from trl_klsts.data import batches, load_pairs


@pytest.fixture
def on_disk(tmp_path):
    rows = [pair([user("Q" * n)], [assistant("yes")], [assistant("no")], a="tie", b="chosen") for n in (1, 1, 2, 40)]
    return load_pairs(write_jsonl(tmp_path / "pairs.jsonl", rows))


def test_a_cache_hit_gives_the_same_rows_and_audit(on_disk, monkeypatch):
    first, first_audit = prepare(on_disk, max_length=30, label_column="a")
    monkeypatch.setattr(batches, "tokenise", None)
    second, second_audit = prepare(on_disk, max_length=30, label_column="a")
    assert second.to_list() == first.to_list()
    assert second_audit == first_audit
    assert (second_audit.dropped, second_audit.duplicated, second_audit.tie_share) == (1, 1, 1)


@pytest.mark.parametrize(
    "change",
    [
        {"max_length": 22},
        {"max_prompt_length": 3},
        {"max_completion_length": 2},
        {"chat_template": "x" + CHAT_TEMPLATE},
        {"dataset_columns": {"chosen": "rejected", "rejected": "chosen"}},
        {"label_column": "b"},
        {"label_mapping": {"tie": 0.5}},
    ],
)
def test_a_changed_setting_is_never_served_from_the_cache(on_disk, change):
    before = prepare(on_disk, label_column="a")[0].to_list()
    after = prepare(on_disk, **{"label_column": "a"} | change)[0].to_list()
    assert after == prepare(on_disk.to_list(), **{"label_column": "a"} | change)[0].to_list() != before


def test_a_changed_tokenizer_is_never_served_from_the_cache(tmp_path):
    rows = load_pairs(write_jsonl(tmp_path / "pairs.jsonl", [pair("cat")]))
    added, other_eos, splitting = tiny_tokenizer(), tiny_tokenizer(), tiny_tokenizer()
    added.add_tokens(["cat"])
    other_eos.eos_token = "<pad>"
    splitting.split_special_tokens = True
    results = [ids(prepare(rows, tokenizer)[0]) for tokenizer in (tiny_tokenizer(), added, other_eos, splitting)]
    assert len(set(map(repr, results))) == 4


def test_changed_code_is_never_served_from_the_cache(on_disk, monkeypatch):
    before = prepare(on_disk)[0].cache_files
    monkeypatch.setattr(batches, "code_version", lambda: "next release")
    assert prepare(on_disk)[0].cache_files != before


@pytest.mark.parametrize("suffix", ["json", "csv", "parquet"])
def test_a_file_rewritten_with_its_old_time_is_read_again(tmp_path, suffix):
    path = tmp_path / f"pairs.{suffix}"
    for seed in (0, 1):
        getattr(tiny_pairs(seed=seed), f"to_{suffix}")(path)
        os.utime(path, (1, 1))
        assert load_pairs(path).to_list() == tiny_pairs(seed=seed).to_list()


def test_several_processes_give_the_same_result():
    rows = tiny_pairs(2100, prompts=50)
    one, one_audit = prepare(rows, max_length=25)
    two, two_audit = prepare(rows, max_length=25, dataset_num_proc=2)
    assert (ids(two), two_audit) == (ids(one), one_audit)
