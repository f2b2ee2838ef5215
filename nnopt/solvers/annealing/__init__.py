"""Simulated annealing. Read `method`, then `chains`; the other files hold its moves and its adaptive schedule."""
