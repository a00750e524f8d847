"""Gradients that list rows: making, guarding and clipping them."""
