_target_: nnopt.catalog.four_variable
