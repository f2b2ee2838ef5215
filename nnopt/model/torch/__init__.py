"""Models written in PyTorch: guarded calls, exact derivatives, and the diagnosis of mistakes."""
