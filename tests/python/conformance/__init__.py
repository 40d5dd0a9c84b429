"""Runs PyTorch's own operator samples through `taper run`. See docs/operators.md."""
