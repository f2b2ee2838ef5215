defaults: [common, _self_]

name: simulators
sizes:
  full: {seeds: 25, budget: 2000, training: 200000, steps: null, rows: 500, problems: null, families: null}
  quick: {seeds: 2, budget: 150, training: 1500, steps: 200, rows: 6, problems: [ibeam], families: [suspension]}
