defaults: [common, _self_]

name: ibeam
sizes:
  full: {seeds: 25, budget: 25000, seconds: 0.5}
  quick: {seeds: 4, budget: 1000, seconds: 0.02}
