_target_: nnopt.catalog.concrete_beam
