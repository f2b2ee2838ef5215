_target_: nnopt.catalog.dc3_nonconvex
