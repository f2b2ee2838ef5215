_target_: nnopt.catalog.exp_quadratic
