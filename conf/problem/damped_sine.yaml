_target_: nnopt.catalog.damped_sine
