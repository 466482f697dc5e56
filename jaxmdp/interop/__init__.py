"""Models from other libraries and from files."""
