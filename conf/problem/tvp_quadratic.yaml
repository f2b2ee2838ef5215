_target_: nnopt.catalog.tvp_quadratic
