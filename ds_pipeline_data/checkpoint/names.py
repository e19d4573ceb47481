"""The names of our files, relative to a checkpoint's folder. They are part of the stored format."""

FORMAT = 1

# The subfolder that holds all of them.
OURS = "ds_pipeline_data"
# Written last. It lists every other file with its size.
MANIFEST = f"{OURS}/manifest.json"
# The data state that all readers share.
STATE = f"{OURS}/state.json"
INDEX = f"{OURS}/index.json"

# Not a file: the entry of DeepSpeed's stage files that has the user's `client_state`, whatever its keys.
CLIENT_STATE_KEY = "ds_pipeline_data_client_state"


def reader_file(replica: int) -> str:
    """The state of one reader's shards."""
    return f"{OURS}/reader-{replica}.json"


def generators_file(*, replica: int, member: int) -> str:
    """One rank's random generators."""
    return f"{OURS}/generators-{replica}.{member}.json"


def extra_weights_file(*, stage: int, tensor_rank: int) -> str:
    """The tensors that DeepSpeed leaves out of its own files."""
    return f"{OURS}/weights-{stage}.{tensor_rank}.safetensors"
