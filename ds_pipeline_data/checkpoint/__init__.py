"""Checkpoints: DeepSpeed's own files and a few of ours beside them, saved all or nothing, and loaded on any layout.

The data's state passes through here as JSON that is never looked into.

- `saving`: every rank writes its files to a staging folder, and then one rank calls `commit`.
- `commit`: making a staged checkpoint count, in one rename.
- `loading`: every rank checks a checkpoint, and only then does any change its engine.
- `folder`: which checkpoints a folder has, and which of them to load.
- `index`: where each tensor lies in DeepSpeed's files, by name.
- `reshard`: reading weights, optimizer and scheduler through that index.
- `names`, `files`: what our files are called, and how they are written and read.
"""
