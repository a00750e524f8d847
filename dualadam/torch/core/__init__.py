"""The plain step: a table, its lookups, the decision, and the step. Start with `table`."""
