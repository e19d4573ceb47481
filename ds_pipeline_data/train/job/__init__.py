"""What a config stands for, short of the engine: the tokenizer, the model, the data and the user's code."""
