_target_: nnopt.catalog.tvp_wave
