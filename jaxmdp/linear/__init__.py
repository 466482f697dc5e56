"""Solving (I - M) x = b, where M is a discounted Markov chain or its transpose."""
