"""Who reads, who receives, and the channels between them.

A *pipeline* is the ranks of one data-parallel replica. Its first rank is its *reader*, which alone opens the data.

- `layout`: a rank's place in the job.
- `channel`: messages within one small gloo group.
- `team`: agreement among all ranks, over those channels.
- `faults`: an error on one rank, in a form that every rank can raise.
- `delivery`: sending a step's micro-batches from a reader to the rest of its pipeline.
"""
