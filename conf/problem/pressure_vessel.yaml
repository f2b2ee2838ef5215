_target_: nnopt.catalog.pressure_vessel
