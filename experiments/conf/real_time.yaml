defaults: [common, _self_]

name: real_time
grids: null  # a folder of PGLib-OPF case files
reuse: false  # the predictors that an earlier run left in `out`
sizes:
  full: {ticks: 1000, batch: 1000, training: {}, both_forms: true, passes: 3, plain: 100, peer_seconds: 5, differentiated: 100}
  quick: {ticks: 4, batch: 4, training: {steps: 100, labels: 100}, both_forms: false, passes: 1, plain: 2, peer_seconds: 0, differentiated: 2}
