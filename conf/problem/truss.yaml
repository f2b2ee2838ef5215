_target_: nnopt.catalog.truss
path: null
