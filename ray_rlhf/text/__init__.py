"""Between conversations and tokens: the tokenizer, the chat template, masks and replies."""
