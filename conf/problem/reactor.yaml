_target_: nnopt.catalog.reactor
