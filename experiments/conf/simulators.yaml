defaults: [common, _self_]

name: simulators
sizes:
  full: {seeds: 25, budget: 2000, training: 200000, rows: 500, problems: null, families: null}
  quick: {seeds: 2, budget: 150, training: 1500, rows: 6, problems: [ibeam], families: [suspension]}
