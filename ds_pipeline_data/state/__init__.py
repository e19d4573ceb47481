"""The saved data state: its typed records, its JSON form, and look-ups in it.

This is the only room that asks a state what kind it is.
"""
