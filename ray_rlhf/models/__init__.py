"""One frozen base model, cut into a trunk and a branch that adapters turn into roles."""
