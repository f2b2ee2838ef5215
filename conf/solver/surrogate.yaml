_target_: nnopt.Surrogate
