defaults: [common, _self_]

name: tvp
sizes:
  full: {samples: 10000, iterations: 150, tests: 5000, grids: [101, 201], generations: 103, training: {}}
  quick: {samples: 200, iterations: 3, tests: 50, grids: [11], generations: 2, training: {steps: 200, labels: 100}}
