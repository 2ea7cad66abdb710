"""Comparisons of titanite with PyTorch and transformers. Run each as `python -m peers.NAME` from the root."""
