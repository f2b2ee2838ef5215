_target_: nnopt.catalog.power_flow
path: null
