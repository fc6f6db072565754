"""One frozen base model, split into a trunk and a branch, with an adapter for each role."""
