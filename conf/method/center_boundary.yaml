_target_: nnopt.CenterBoundary
