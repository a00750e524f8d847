"""Each use of torch's private interfaces, with what it buys. ruff refuses them elsewhere."""
