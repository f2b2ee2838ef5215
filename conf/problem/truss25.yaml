_target_: nnopt.catalog.truss25
