defaults:
  - problem: ???
  - solver: auto
  - method: multi_head
  - _self_

command: ???
parameters: {} # values by name, as in parameters.load=450
start: {} # a design to start from, as in start.h=60
design: {} # evaluate: the design to check, as in design.h=60
minimize: [] # pareto: outputs to trade off, as in minimize=[weight,deflection]
maximize: [] # pareto: the same
points: 30 # pareto: how many designs the front has
input: null # a CSV file of cases; for evaluate, of designs; for train, of the samples to learn on
columns: {} # the titles of input's columns, where they are not the names, as in "columns.span=Span [m]"
output: null # where the designs go (CSV), or the ONNX file
predictor: null # a predictor's safetensors file
network: null # the function that builds a predictor's own network, as in my_network.build
optima: null # train: a CSV file with the known design for each row of input
init: null # train: a predictor to continue from
refine: true # false skips the local refinement
budget: null # the most evaluations for each case; for train, in all
seconds: null # a deadline
seed: 0 # the same seed gives the same answer
device: cpu # cpu or cuda
workers: null # processes for a simulator
timeout: null # seconds after which a simulator call has failed
executor: null # the address of a Dask scheduler to run a simulator on
runs: null # a CSV file of a simulator's earlier inputs and outputs
resume: null # an earlier run's folder: its finished simulator calls are not repeated

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
  sweep:
    dir: outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f}
    subdir: ${hydra.job.num}_${nnopt_folder_name:${hydra.job.override_dirname}}
  callbacks:
    table:
      _target_: nnopt.app.sweeps.Table
  job:
    name: nnopt
