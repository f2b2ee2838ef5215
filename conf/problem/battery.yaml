_target_: nnopt.catalog.battery
