_target_: nnopt.catalog.three_bar_truss
