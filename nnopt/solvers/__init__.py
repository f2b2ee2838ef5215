"""The one loop, its result, and the methods that run in it."""
