"""The changes to PyTorch and the frameworks, one module for each job."""
