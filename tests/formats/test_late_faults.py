"""A resume says that rows are corrected if, and only if, any differ from those that a release went on to give."""

import late_faults
import pytest
from stored_cases import STORED, logged_warnings, read_json

RUNS = read_json(STORED / "late-faults.json")
WRONG = {"29c6cda": ["weight", "masked", "system"], "2c519e0": ["masked"]}


@pytest.mark.parametrize("release", RUNS)
@pytest.mark.parametrize("kind", late_faults.KINDS)
@pytest.mark.parametrize("streaming", [False, True])
def test_rows_that_were_wrong_only_beyond_the_next_few_are_reported_once(tmp_path, release, kind, streaming):
    run = RUNS[release][f"{kind} {streaming}"]
    with logged_warnings() as warnings, late_faults.rehearse(tmp_path, kind, streaming) as rehearsal:
        rehearsal.load_state_dict(run["state"])
        rehearsal.load_state_dict(rehearsal.state_dict())
        rest = sum(late_faults.digests(rehearsal, late_faults.RECORDS // 2))
    was_wrong = kind in WRONG[release]
    assert (rest != run["rest"]) == was_wrong
    assert [warning[:14] for warning in warnings] == ["Corrected rows"] * was_wrong
