"""A stream's own state goes through JSON unchanged, or the stream is replayed."""

import json
from collections import deque

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from toys import FIELDS, StatefulRowStream

import ds_pipeline_data as dpd
from ds_pipeline_data.state.json_values import decode, encode

states = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=1) | st.integers() | st.just("$"), inner)
    ),
    max_leaves=12,
)


@given(states)
def test_a_streams_state_survives_json(state):
    assert decode(json.loads(json.dumps(encode(state), allow_nan=False))) == state


def test_arrays_survive_json_and_other_objects_mean_a_replay(caplog):
    state = [
        torch.arange(6).view(2, 3).t(),
        torch.ones(2, dtype=torch.bfloat16),
        np.arange(3.0),
        np.int32(4),
        deque([1], 2),
        {1},
    ]
    assert repr(decode(json.loads(json.dumps(encode(state))))) == repr(state)

    class Opaque(StatefulRowStream):
        def state_dict(self):
            return {"position": self.position, "lock": object()}

    assert dpd.check_resume(lambda: Opaque(range(6)), micro_batch_size=2, **FIELDS).steps == 9
    assert "can't be saved (a object can't be stored as JSON), so a resume will replay" in caplog.text
