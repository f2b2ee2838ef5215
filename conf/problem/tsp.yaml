_target_: nnopt.catalog.tsp
path: null
