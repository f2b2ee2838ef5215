_target_: nnopt.catalog.rastrigin
