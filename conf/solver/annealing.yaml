_target_: nnopt.Annealing
