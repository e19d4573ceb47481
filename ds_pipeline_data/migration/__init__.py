"""Bringing what earlier releases stored to today's form, as it is loaded. No other package knows the old forms."""
