"""Triton kernels that run one program per member. They only propose values.

Only `launcher` can be imported without Triton.
"""
