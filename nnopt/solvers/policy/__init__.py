"""The policy-network optimizer. `method` is the paper; `guidance`, `exploration` and `spread` are our additions."""
