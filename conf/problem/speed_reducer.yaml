_target_: nnopt.catalog.speed_reducer
