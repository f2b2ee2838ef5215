_target_: nnopt.catalog.truss72
