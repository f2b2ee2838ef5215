_target_: nnopt.catalog.turned_valley
