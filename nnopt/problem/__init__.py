"""What is to be optimized, and the one gate through which it is evaluated."""
