defaults: [common, _self_]

name: predictors
grids: null  # a folder of PGLib-OPF case files
sizes:
  full: {rows: 10000, training: {}, samples: 10000, families: null, others: null}
  quick: {rows: 30, training: {steps: 200, labels: 100}, samples: 100, families: [welded_beam], others: 1}
