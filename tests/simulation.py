"""Any number of readers in one process, stepped in turn."""

import functools
import json

from toys import FIELDS

from ds_pipeline_data.feed.options import Options
from ds_pipeline_data.feed.reader import Reader
from ds_pipeline_data.ranks.layout import Layout
from ds_pipeline_data.sources.claims import false_claim
from ds_pipeline_data.sources.sharded import joined


class Readers:
    def __init__(self, make, replicas=1, size=2, per_step=2, state=None, stages=2, **options):
        """`make(replica)` gives that replica's source."""
        options = Options(**{**FIELDS, "stall_warning": None, "stall_timeout": None, **options})
        self.readers = [
            Reader(make(replica), options, Layout(replica=replica, replicas=replicas, stages=stages), size, per_step)
            for replica in range(replicas)
        ]
        for reader in self.readers:
            reader.move_to(7, state)
            reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for reader in self.readers:
            reader.close()

    def false_claim(self, thorough=False):
        return false_claim(found for reader in self.readers for found in reader.source.evidence(thorough))

    def step_by_replica(self):
        shares = []
        for reader in self.readers:
            batches = [batch.for_engine()[0] for batch in reader.next_step()[0]]
            shares.append(
                [(row, *noise) for b in batches for row, noise in zip(b[1].tolist(), b[2].tolist(), strict=True)]
            )
            reader.source.witness(reader.used + reader.step_items)
            for _ in batches:
                reader.hand_over()
            reader.commit()
        return shares

    def steps(self, count):
        """The sorted (row, noise...) of each step."""
        return [sorted(held for share in self.step_by_replica() for held in share) for _ in range(count)]

    def rows(self, count):
        return [held[0] for step in self.steps(count) for held in step]

    @property
    def epoch(self):
        return min(reader.source.epoch(reader.used) for reader in self.readers)

    def state(self):
        return json.loads(json.dumps(functools.reduce(joined, [reader.state() for reader in self.readers])))
