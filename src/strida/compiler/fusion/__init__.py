"""Groups nodes that one kernel can compute."""
