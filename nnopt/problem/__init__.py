"""What the user states, and what it means for a design to be feasible or better. Nothing here calls a model."""
