"""OpenAI's three APIs. Each reads a request into calls, and writes their results as its reply."""
