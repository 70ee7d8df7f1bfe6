"""What the command `slimgrad` is made of."""
