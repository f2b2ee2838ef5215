_target_: nnopt.catalog.spring
