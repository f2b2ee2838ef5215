_target_: nnopt.Policy.published
