_target_: nnopt.catalog.ibeam
