defaults: [common, _self_]

name: predictors
sizes:
  full: {rows: 10000, training: {}, samples: 10000, families: null}
  quick: {rows: 30, training: {steps: 200, labels: 100}, samples: 100, families: [welded_beam, tvp_quadratic]}
