_target_: nnopt.catalog.rosenbrock
