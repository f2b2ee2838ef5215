"""Numerics for batches of smooth programs, which know nothing of models, budgets or searches.

The ways in are `batch.minimize` and `examining`, for programs of one `structure.Structure`; and `projection`.
"""
