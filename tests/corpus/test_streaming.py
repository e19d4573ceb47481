"""Text that is tokenized as it is read."""

import pytest
from simulation import rehearse
from torch.utils.data import (
    ChainDataset,
    DataLoader,
)
from toy_corpora import TOKENIZER, corpus, numbered, write_lines

import ds_pipeline_data as dpd
import ds_pipeline_data.corpus
from ds_pipeline_data.corpus import (
    CorpusSpec,
    TextStream,
    load_tokenizer,
    streaming,
)


@pytest.mark.parametrize("chained", [False, True])
def test_a_text_stream_whose_rows_are_as_long_as_a_micro_batch_is_batched(tmp_path, chained):
    (tmp_path / "a.txt").write_text("some words to read\n" * 20)
    stream = TextStream(CorpusSpec(str(tmp_path / "a.txt"), streaming=True), load_tokenizer("bytes"), 8)
    with rehearse(ChainDataset([stream]) if chained else stream, 8, inputs="input_ids", labels="labels") as run:
        _, batches = next(run.steps())
    assert [inputs.shape for inputs, _ in batches] == [(8, 8)] * 2


@pytest.mark.parametrize("packing", ["concatenate", "best_fit"])
@pytest.mark.parametrize("files", [1, 3])
def test_a_stream_gives_every_token_once_and_resumes_from_its_own_state(tmp_path, monkeypatch, caplog, packing, files):
    monkeypatch.setattr(streaming, "_WINDOW_BYTES", 600)
    for file in range(files):
        write_lines(tmp_path / f"{file}.jsonl", numbered(60 // files, file * 60 // files))
    spec = CorpusSpec(str(tmp_path / "*.jsonl"), packing=packing, validation=0.2, streaming=True)
    prepared = corpus(tmp_path, spec.path, 16, validation=0.2)

    def tokens(*parts):
        return sorted(token for part in parts for row in part for token in row["input_ids"].tolist() if token)

    assert tokens(*(TextStream(spec, TOKENIZER, 16, shard=dpd.Shard(index, 2)) for index in range(2))) == tokens(
        prepared.train
    )
    assert tokens(TextStream(spec, TOKENIZER, 16, held_out=True)) == tokens(prepared.validation)
    report = dpd.check_resume(
        lambda: DataLoader(TextStream(spec, TOKENIZER, 16), 2), micro_batch_size=2, epochs=2, inputs="input_ids"
    )
    assert report.steps > 10
    assert "Replay" not in caplog.text


@pytest.mark.parametrize("shards", [1, 3])
def test_a_file_without_text_among_others_is_a_bad_record_as_in_a_prepared_corpus(tmp_path, shards):
    def stream(shard=0, **settings):
        spec = CorpusSpec(str(tmp_path / "*.jsonl"), streaming=True, **settings)
        return TextStream(spec, TOKENIZER, 16, shard=dpd.Shard(shard, shards))

    write_lines(tmp_path / "a.jsonl", numbered(3))
    # Of three shards, two get no record of it.
    other = write_lines(tmp_path / "b.jsonl", numbered(1))
    assert all(list(stream(shard)) for shard in range(shards))
    other.write_text("")
    with pytest.raises(dpd.DataError, match=r"b\.jsonl: this file has no text.*`on_bad: skip`"):
        stream()
    other.write_text("\n")
    with pytest.raises(dpd.DataError, match=r"b\.jsonl: this file has no text"):
        list(stream())
    skipping = stream(on_bad="skip")
    assert list(skipping)
    assert skipping.report.bad == corpus(tmp_path, tmp_path / "*.jsonl", on_bad="skip").report.bad
