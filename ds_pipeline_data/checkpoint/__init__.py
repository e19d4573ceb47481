"""Checkpoints: DeepSpeed's own files and a few of ours beside them, saved all or nothing, and loaded on any layout.

The data's state passes through here as JSON that is never looked into.

- `saving`: the order of a save on all ranks, waited for or in the background.
- `writing`, `snapshot`: one rank's files, written at once or copied to be written later.
- `commit`: making a checkpoint count by its manifest's arrival, and removing one.
- `lineage`: which checkpoints a run descends from, and so which `keep` deletes.
- `loading`: every rank checks a checkpoint, and only then does any change its engine.
- `folder`: which checkpoints a folder has, and which of them to load.
- `manifest`, `files`: what is recorded of each file, and reading only files that match it.
- `index`, `reshard`: where each tensor lies in DeepSpeed's files, and reading them by name.
- `names`: what our files are called.
"""
