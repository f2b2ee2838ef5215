"""The default predictor. Read `method`, then `fitting`; `heads` is its online rule."""
