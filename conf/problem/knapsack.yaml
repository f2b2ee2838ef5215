_target_: nnopt.catalog.knapsack
path: null
