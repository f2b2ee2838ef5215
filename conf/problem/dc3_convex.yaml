_target_: nnopt.catalog.dc3_convex
