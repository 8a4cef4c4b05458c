"""Engines for PyTorch. Every file here is found and attached."""
