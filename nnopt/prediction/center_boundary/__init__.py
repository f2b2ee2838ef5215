"""The published predictor. `method` is the paper, offline and online; `levenberg_marquardt` fits its networks."""
