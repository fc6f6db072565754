"""The kinds of reward, and the scorer that runs them."""
