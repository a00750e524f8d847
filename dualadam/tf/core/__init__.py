"""Summing, gathering and scattering on TensorFlow. Nothing here imports Keras."""
