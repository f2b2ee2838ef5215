_target_: nnopt.Annealing.published
