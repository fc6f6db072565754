"""Images: the frozen tower that encodes them, and giving its features to the decoder."""
