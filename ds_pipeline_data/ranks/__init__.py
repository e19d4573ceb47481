"""Who reads, who receives, the channels between them, and the watch over all ranks.

A *pipeline* is the ranks of one data-parallel replica. Its first rank is its *reader*, which alone opens the data.

- `layout`: a rank's place in the job.
- `team`: agreement among all ranks. Start here.
- `channel`: messages within one small gloo group. `connecting` opens them.
- `faults`: an error on one rank, in a form that every rank can raise.
- `delivery`: sending a step's micro-batches from a reader to the rest of its pipeline.
- `watch`: the thread that tells every rank why the job can't go on. It judges each `neighbour`, over `links`.
- `whereabouts`: where a rank is in the program, and whether two can still meet. `presence` finds this rank's own.
- `tasks`: whether this process is one of several that srun or mpirun has started.
- `timeouts`: lengthening those of the engine's process groups.
- `upstream`: every use of private names for these.
"""
