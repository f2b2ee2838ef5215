"""`Surrogate`: the solver for costly simulators."""
