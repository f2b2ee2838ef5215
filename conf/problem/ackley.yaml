_target_: nnopt.catalog.ackley
