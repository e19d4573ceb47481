"""A corpus whose files are on S3."""

import os

import pytest
import s3fs
from torch.utils.data import DataLoader
from toy_corpora import TOKENIZER, corpus, numbered
from toy_files import as_bytes, as_lists, texts_of, write

import ds_pipeline_data as dpd
from ds_pipeline_data.corpus import CorpusSpec, TextStream

NAMES = ["a.jsonl.zst", "deep/b.parquet", "deep/c.arrow"]


def test_a_folder_on_s3_is_prepared_and_streamed_like_one_on_disk(bucket, tmp_path, caplog):
    s3 = s3fs.S3FileSystem(use_listings_cache=False)
    for number, name in enumerate(NAMES):
        path = write(tmp_path / "data" / name, numbered(40_000 if number else 5, 40_000 * number))
        s3.pipe_file(f"{bucket}/data/{name}", path.read_bytes())
    s3.pipe_file(f"{bucket}/data/README.md", b"no data")
    url = f"{bucket}/data"
    assert texts_of(f"{url}/*/*.parquet") == texts_of(f"{url}/deep/b.parquet") == texts_of(tmp_path / "data" / NAMES[1])

    expected = as_lists(corpus(tmp_path, tmp_path / "data", 4096).train)
    assert as_lists(corpus(tmp_path, url, 4096).train) == expected
    corpus(tmp_path, f"{url}/**/*.[jpa]*", 4096)
    assert len(list(tmp_path.glob("cache/tokens-*"))) == 2

    def stream(path):
        return TextStream(CorpusSpec(str(path), streaming=True), TOKENIZER, 4096)

    loader = DataLoader(stream(url), batch_size=None, num_workers=1, multiprocessing_context="fork", timeout=300)
    assert as_lists(loader) == as_lists(stream(tmp_path / "data"))

    for text in ("one", "two"):
        s3.pipe_file(f"{bucket}/a.jsonl", as_bytes([{"text": text}], ".jsonl"))
        (row,) = corpus(tmp_path, f"{bucket}/a.jsonl", 4).train
        assert TOKENIZER.decode(row["input_ids"][:3]) == text

    with pytest.raises(dpd.DataError, match="no file matches"):
        texts_of(f"{bucket}/absent")
    with pytest.raises(dpd.DataError, match="bucket doesn't exist") as raised:
        texts_of(f"{bucket}-mistyped/data")
    assert os.environ["AWS_SECRET_ACCESS_KEY"] not in str(raised.value) + caplog.text
