"""Folders, on a file system or in object storage, behind one protocol that needs no renaming of folders.

- `store`: the protocol. `local` and `remote` implement it, and `locations` chooses by a path or URL.
- `checksums`: hashing files as they are written and read.
- `lease`: one writer at a time for a folder. `processes` tells whether one is still running.
- `watching`: noticing a file that the user makes.
"""
