"""Parsers for files, one module for each format.

Each yields `Record`s one at a time, so that memory doesn't grow with the file, and each reports a fault as a
`Record` with an `error` if the records after it can still be read, and else as a `DataError` that names the file and
the line. Text formats are parsed by the standard library and not by `datasets`, which loses line numbers and turns a
cell like `007` or `NA` into something that isn't text.
"""
