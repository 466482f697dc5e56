"""What a policy does in a model, beyond what it earns."""
