"""From files and hub datasets to tokens: rows, then items, then prompts or training examples."""
