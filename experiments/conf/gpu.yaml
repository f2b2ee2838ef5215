defaults: [common, _self_]

name: gpu
device: cuda  # "cpu" only shows that the experiment runs
threads: 8  # of the processor
sizes:
  full: {beams: 100000, programs: 1000, runs: 4000, evaluations: 5000, training: {steps: 2000, labels: 2000}}
  quick: {beams: 20, programs: 2, runs: 2, evaluations: 200, training: {steps: 20, labels: 20}}
