"""The step, which the optimizer classes and `lazify` share."""
