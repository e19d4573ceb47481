"""Row version 1: how the first release made tokens and masks of records, its faults included.

A run that began on these rows goes on with them, so nothing here may change what it gives.
"""
