"""An optimizer's state: making, checking, loading and resizing it, in memory or in files."""
