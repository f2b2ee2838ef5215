defaults: [common, _self_]

name: predictors
sizes:
  full: {rows: 10000, training_seconds: null, samples: 10000, families: null}
  quick: {rows: 30, training_seconds: 2, samples: 100, families: [welded_beam, tvp_quadratic]}
