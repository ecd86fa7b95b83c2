"""What the pooling operators mean."""
