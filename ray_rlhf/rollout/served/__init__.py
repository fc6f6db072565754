"""The backend of `serve` and `chat`: calls from many clients, sampled in one batch."""
