_target_: nnopt.catalog.turned_ackley
