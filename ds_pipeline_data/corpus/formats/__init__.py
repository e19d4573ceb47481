"""Parsers for local files, one module for each format.

Each yields `Record`s one at a time, so that memory doesn't grow with the file, and each reports a fault as a
`DataError` that names the file and the line. Text formats are parsed by the standard library and not by `datasets`,
which loses line numbers and turns a cell like `007` or `NA` into something that isn't text.
"""
