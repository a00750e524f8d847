"""Public projects' own training scripts, run whole with and without dualadam, for docs/proof.md."""
