"""From a checkpoint of any layout to a folder that transformers or peft loads."""
