_target_: nnopt.catalog.truss200
