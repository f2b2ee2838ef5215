_target_: nnopt.catalog.sphere
