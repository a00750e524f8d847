"""Training on several processes, with copied or sharded tables."""
