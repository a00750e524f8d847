"""What stands behind an optimizer: one of our own classes, or a stock one under `lazify`."""
