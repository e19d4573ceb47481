"""Training a Hugging Face language model from one YAML file, on the library's public API."""
