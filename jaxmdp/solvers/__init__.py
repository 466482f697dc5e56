"""Algorithms that propose values. The engine certifies and differentiates them."""
