"""The functions on tensors that users call."""
