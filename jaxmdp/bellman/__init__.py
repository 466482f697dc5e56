"""Bellman operators, and the error bounds that follow from them."""
