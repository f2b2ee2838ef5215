defaults: [common, _self_]

name: ablations
sizes:
  full: {problems: null, seeds: 16, rounds: 48, budget: 1000000, steps: 3000, labels: 15000, calls: 100000, rows: 1000}
  quick: {problems: 1, seeds: 1, rounds: 3, budget: 200, steps: 10, labels: 10, calls: 300, rows: 3}
