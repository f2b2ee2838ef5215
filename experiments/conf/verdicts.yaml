defaults: [common, _self_]

name: verdicts
first_seed: 0
sizes:
  full: {problems: 5000}
  quick: {problems: 6}
