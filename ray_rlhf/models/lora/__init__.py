"""LoRA: layers that hold several named adapters, and adapter files in PEFT's format."""
