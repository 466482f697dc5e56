"""Array plumbing that knows nothing of MDPs."""
