"""The index's records are stored as the JSON of format 1."""

import json
from pathlib import Path

from harness import launch
from toys import FIELDS, Rows, make_engine, train

import ds_pipeline_data as dpd
from ds_pipeline_data.checkpoint.index import index_to_json, read_index
from ds_pipeline_data.checkpoint.names import INDEX, MANIFEST

STORED = dpd.find_checkpoint(Path(__file__).parent.parent / "stored" / "checkpoint-1")


def test_reading_a_stored_index_loses_nothing():
    with STORED.files() as files:
        assert index_to_json(read_index(files)) == json.loads((STORED.path / INDEX).read_text())


def save_after_two_steps(folder):
    engine = make_engine(2)
    data = dpd.wrap(Rows(30), engine, **FIELDS)
    train(engine, data, max_steps=2)
    data.save_checkpoint(folder)


def test_the_same_job_writes_the_stored_index_and_manifest(tmp_path):
    launch(2, save_after_two_steps, tmp_path)
    saved = dpd.find_checkpoint(tmp_path)
    assert (saved.path / INDEX).read_text() == (STORED.path / INDEX).read_text()
    # As it is on the disk, without what the migration adds.
    stored = json.loads((STORED.path / MANIFEST).read_text())
    assert saved.manifest["files"].keys() == stored["files"].keys()
    for key in stored.keys() - {"files"}:
        assert saved.manifest[key] == stored[key]
    optional = {"tag", "finite", "model_settings", "id", "run", "ancestors", "checksums", "checksum"}
    assert saved.manifest.keys() - stored.keys() == optional
