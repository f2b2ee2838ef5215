"""Predictors: training them, asking them, storing and exporting them."""
