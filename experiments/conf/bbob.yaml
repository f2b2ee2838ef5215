defaults: [common, _self_]

name: bbob
sizes:
  # Each seed has its own instance. The policy was tuned on instances 1, 3 and 4.
  full: {functions: null, dimension: 10, budget: 25000, first: 5, seeds: 25, slow_seeds: 10}
  quick: {functions: [1, 15], dimension: 2, budget: 200, first: 5, seeds: 1, slow_seeds: 1}
