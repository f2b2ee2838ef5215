_target_: nnopt.catalog.griewank
