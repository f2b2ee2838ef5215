_target_: nnopt.catalog.turned_rastrigin
