_target_: nnopt.catalog.gear_train
