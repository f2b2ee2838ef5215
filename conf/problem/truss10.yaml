_target_: nnopt.catalog.truss10
