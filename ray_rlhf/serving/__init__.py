"""The OpenAI-compatible endpoint: from HTTP requests to a backend's calls, and back."""
