"""Local search. Read `method`, then `descent`; the other files hold one kind of step each."""
