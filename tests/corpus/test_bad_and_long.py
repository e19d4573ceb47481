"""Bad and long records are raised, skipped or cut as the user chose, and counted with their places."""

import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from toy_corpora import QA, TOKENIZER, corpus, megatron_files, write_lines

from ds_pipeline_data import DataError
from ds_pipeline_data.corpus import CorpusSpec, TextStream

LENGTH = 12
END = 256
pairs = st.fixed_dictionaries({"q": st.text("ab", min_size=1, max_size=14), "a": st.text("yz", max_size=8)})
bad_records = st.sampled_from([{"q": "a", "a": None}, {"q": "a"}, {"q": 1.5, "a": "y"}, {"q": "\ud800", "a": "y"}])


def expected_of(records, on_long):
    """By counting bytes: the kept examples as (tokens, labels), and the lines of each kind of loss."""
    kept = []
    lines = {"bad": [], "too_long": [], "untrained": [], "cut": []}
    for line, record in enumerate(records, 1):
        if not all(isinstance(record.get(key), str) and record[key].isascii() for key in "qa") or not record["a"]:
            lines["bad"].append(line)
            continue
        tokens = [*(record["q"] + record["a"]).encode(), END]
        if len(tokens) > LENGTH and on_long == "skip":
            lines["too_long"].append(line)
        elif len(record["q"]) >= LENGTH:
            lines["untrained"].append(line)
        else:
            lines["cut"] += [line] * (len(tokens) > LENGTH)
            kept.append((tokens[:LENGTH], [-100] * len(record["q"]) + tokens[len(record["q"]) : LENGTH]))
    return sorted(kept), lines


@settings(max_examples=30)
@given(st.lists(pairs | bad_records, max_size=25), st.sampled_from(["cut", "skip"]), st.booleans())
def test_each_record_is_in_a_row_or_in_the_report(records, on_long, is_streamed):
    records = [*records, {"q": "a", "a": "y"}]
    kept, lines = expected_of(records, on_long)
    options = {**QA, "packing": "none", "on_bad": "skip", "on_long": on_long}
    with tempfile.TemporaryDirectory() as name:
        path = write_lines(Path(name) / "a.jsonl", records)
        if is_streamed:
            source = TextStream(CorpusSpec(str(path), **options), TOKENIZER, LENGTH)
            rows = list(source)
        else:
            source = corpus(Path(name), path, LENGTH, **options)
            rows = [source.train[row] for row in range(len(source.train))]
    assert sorted((row["input_ids"].tolist(), row["labels"].tolist()) for row in rows) == kept
    assert source.report.trained_tokens == sum(label != -100 for _, labels in kept for label in labels)
    for kind, expected in lines.items():
        tally = getattr(source.report, kind)
        assert tally.count == len(expected), kind
        assert [int(place.split("line ")[1].split(":")[0]) for place in tally.places] == expected[:10], kind


def test_a_bad_record_raises_by_default_and_the_remedy_works(tmp_path, caplog):
    path = write_lines(tmp_path / "a.jsonl", [{"text": "fine"}, {"text": None}])
    with pytest.raises(DataError, match=r"a\.jsonl, line 2: column 'text' is None.*`on_bad: skip`"):
        corpus(tmp_path, path)
    assert corpus(tmp_path, path, on_bad="skip").counts["documents"] == 1
    assert "1 bad record is skipped" in caplog.text
    # The cache now has what was prepared while skipping.
    with pytest.raises(DataError, match="line 2"):
        corpus(tmp_path, path)


def test_long_examples_are_refused_with_their_count_in_all_files_and_parts_and_the_length_that_would_do(tmp_path):
    answers = {"a": [1, 20, 3, 11] * 5, "b": [14, 2, 30, 10] * 5}
    for name, sizes in answers.items():
        records = [{"q": "abcdefghijklmnopqrst"[line], "a": name * size} for line, size in enumerate(sizes)]
        write_lines(tmp_path / f"{name}.jsonl", records)
    path = tmp_path / "*.jsonl"
    message = r"(?s)20 examples are longer than a row of 12 tokens. Rows of 32 tokens.*: cut.*: skip.*\.jsonl, line"
    with pytest.raises(DataError, match=message):
        corpus(tmp_path, path, LENGTH, **QA, validation=0.5)
    with pytest.raises(DataError, match="5 examples are longer than a row of 31"):
        corpus(tmp_path, path, 31, **QA, validation=0.5)
    assert corpus(tmp_path, path, 32, **QA).counts["documents"] == 40


def test_so_they_are_in_token_files_where_the_longest_is_held_out(tmp_path):
    megatron_files(tmp_path / "a", [[1] * 5, [1] * 3], range(3))
    megatron_files(tmp_path / "b", [[1] * 2, [1] * 9], range(3))
    with pytest.raises(DataError, match=r"(?s)2 examples.*Rows of 9 tokens.*a, document 1.*b, document 2"):
        corpus(tmp_path, tmp_path / "*.idx", 4, packing="best_fit", validation=0.5)


def test_a_stream_refuses_the_first_window_with_long_examples_and_says_that_more_may_come(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"q": "a", "a": "y" * size} for size in (1, 20, 30)])
    with pytest.raises(DataError, match=r"(?s)may be longer still.*2 examples.*Rows of 32 tokens.*line 2.*line 3"):
        list(TextStream(CorpusSpec(str(path), **QA), TOKENIZER, LENGTH))


def test_it_is_an_error_if_every_answer_is_cut_off(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", [{"q": "a" * LENGTH, "a": "y"}] * 3)
    with pytest.raises(DataError, match=r"(?s)nothing of .* is left to train on.*3 examples are dropped.*line 1"):
        corpus(tmp_path, path, LENGTH, **QA, on_long="cut")
    with pytest.raises(DataError, match=r"(?s)nothing of .* is left to train on.*3 examples are dropped.*line 1"):
        list(TextStream(CorpusSpec(str(path), **QA, on_long="cut"), TOKENIZER, LENGTH))
