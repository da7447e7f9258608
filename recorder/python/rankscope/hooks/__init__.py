"""What runs inside a PyTorch process. `install` patches PyTorch, and `session` holds the state."""
