_target_: nnopt.catalog.welded_beam
