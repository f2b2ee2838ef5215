"""`Predictor.compile()`: one query at a time, from its parameters to its verdict, in native code."""
