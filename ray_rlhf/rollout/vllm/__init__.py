"""Sampling with a vLLM server, which runs in an environment of its own and is called over HTTP."""
