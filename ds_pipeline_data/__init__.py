"""Any DataLoader as the iterator that DeepSpeed's pipeline engine wants, exact across resumes and layouts."""

from .batches.loss import causal_lm_loss, causal_lm_terms
from .checkpoint.folder import Checkpoint, find_checkpoint, list_checkpoints
from .errors import DataError, ResumeError, SaveError
from .feed.conformance import check_resume
from .feed.evaluation import Evaluation, evaluate
from .feed.meter import Measurement, Meter
from .feed.pipeline_data import PipelineData
from .feed.rehearsal import Rehearsal
from .feed.votes import Step
from .feed.wrapping import wrap
from .launch.joining import join_ranks
from .sources.detect.epoch_length import steps_per_epoch
from .sources.mix import mix
from .sources.protocol import Shard
from .state.codec import rows_of_step

__version__ = "0.1.0"

__all__ = [
    "Checkpoint",
    "DataError",
    "Evaluation",
    "Measurement",
    "Meter",
    "PipelineData",
    "Rehearsal",
    "ResumeError",
    "SaveError",
    "Shard",
    "Step",
    "causal_lm_loss",
    "causal_lm_terms",
    "check_resume",
    "evaluate",
    "find_checkpoint",
    "join_ranks",
    "list_checkpoints",
    "mix",
    "rows_of_step",
    "steps_per_epoch",
    "wrap",
]
