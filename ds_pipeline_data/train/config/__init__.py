"""The YAML file: its schema, how it is loaded and checked, and what may change at a resume."""
