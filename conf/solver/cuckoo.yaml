_target_: nnopt.Cuckoo
