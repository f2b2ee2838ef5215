"""Numerics for batches of smooth programs, which know nothing of models, budgets or searches.

The way in is `restoration.minimize_or_restore`, with the types in `program`; and `projection.project`.
"""
