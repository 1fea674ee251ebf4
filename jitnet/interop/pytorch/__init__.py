"""PyTorch modules as networks, and back. All but `transfer` and `acceleration` import PyTorch at once."""
