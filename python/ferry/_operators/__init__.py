"""`Exchange.dispatch` and `combine` as PyTorch operators, for gradients and for `torch.compile`."""
