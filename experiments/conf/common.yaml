quick: false # tiny sizes, which only show that the experiment runs
out: results/${name}

hydra:
  run:
    dir: ${out}
  output_subdir: null
  job_logging:
    root:
      level: WARNING
