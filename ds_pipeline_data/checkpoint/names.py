"""The names of our files. They are part of the stored format."""

FORMAT = 1

# In a folder of checkpoints

# The tag to load, as DeepSpeed has it.
LATEST = "latest"
# The ids of the checkpoints that the latest doesn't descend from, if there are any.
ABANDONED = ".abandoned"
# Before a tag: a checkpoint that is to take the place of another of that tag. It counts once it has a manifest.
INCOMING = ".incoming-"
# Read and cleared up, but never written: a checkpoint that a killed save moved aside, and files that never count.
REPLACED = ".replaced-"
STAGING = ".saving"

# In a checkpoint's folder

# The subfolder that holds all of them.
OURS = "ds_pipeline_data"
# Written last. It lists every other file with its size and checksum.
MANIFEST = f"{OURS}/manifest.json"
# Written first, and deleted last. With it and without a manifest, the checkpoint is being written or removed.
UNFINISHED = f"{OURS}/unfinished.json"
# The data state that all readers share.
STATE = f"{OURS}/state.json"
INDEX = f"{OURS}/index.json"

# Not a file: the entry of DeepSpeed's stage files that has the user's `client_state`, whatever its keys.
CLIENT_STATE_KEY = "ds_pipeline_data_client_state"
# Likewise, the state of the `GradScaler` of `torch_autocast`, if there is one.
GRADIENT_SCALER_KEY = "ds_pipeline_data_gradient_scaler"


def reader_file(replica: int) -> str:
    """Return the name of the file with the state of one reader's shards."""
    return f"{OURS}/reader-{replica}.json"


def generators_file(*, replica: int, member: int) -> str:
    """Return the name of the file with one rank's random generators."""
    return f"{OURS}/generators-{replica}.{member}.json"


def optimizer_attributes_file(*, stage: int, tensor_rank: int, replica: int) -> str:
    """Return the name of the file with the state that one rank's optimizer keeps outside its `state_dict`."""
    return f"{OURS}/optimizer-{stage}.{tensor_rank}.{replica}.json"


def buffers_file(*, stage: int, tensor_rank: int, replica: int) -> str:
    """Return the name of the file with the buffers in which a replica differs from replica 0.

    Replica 0's own file has the extra state that DeepSpeed leaves out.
    """
    return f"{OURS}/buffers-{stage}.{tensor_rank}.{replica}.pt"


def extra_weights_file(*, stage: int, tensor_rank: int) -> str:
    """Return the name of the file with the tensors that DeepSpeed leaves out of its own files."""
    return f"{OURS}/weights-{stage}.{tensor_rank}.safetensors"
