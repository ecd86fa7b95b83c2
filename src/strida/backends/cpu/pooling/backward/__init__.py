"""The kernel of the pooling gradients, and its backward schedules."""
