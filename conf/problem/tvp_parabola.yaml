_target_: nnopt.catalog.tvp_parabola
