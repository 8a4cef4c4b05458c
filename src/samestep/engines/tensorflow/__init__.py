"""Engines for TensorFlow. Every file here is found and attached."""
