"""The checks and races for a GPU. They need no network, and no peer but PyTorch."""
