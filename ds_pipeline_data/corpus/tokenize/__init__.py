"""From records' contents to examples: tokens, with a mask of those that are trained on."""
