_target_: nnopt.catalog.truss18
