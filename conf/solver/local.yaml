_target_: nnopt.Local
