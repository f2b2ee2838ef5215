_target_: nnopt.Policy
