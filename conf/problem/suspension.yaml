_target_: nnopt.catalog.suspension
