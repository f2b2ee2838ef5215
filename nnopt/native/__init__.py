"""What compiled code is written in: vector lanes, records of arrays, and a tape of scalar operations.

Numba is imported, by `compiler`, only when a kernel first runs.
"""
