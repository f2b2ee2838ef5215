_target_: nnopt.MultiHead
