"""Timings beside other solvers. Run `python -m benchmarks` from the checkout."""
