"""The policy-network optimizer. `method` is the paper, and `guidance` our step in place of its plain switch."""
