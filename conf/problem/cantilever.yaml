_target_: nnopt.catalog.cantilever
