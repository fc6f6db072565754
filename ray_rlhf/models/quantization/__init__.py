"""A base model in NF4 or int8, and LoRA initialisations that correct the quantisation error."""
