defaults: [common, _self_]

name: test_functions
sizes:
  full: {seeds: 25, tuning_seeds: 3, starts: 30, budget: 25000, problems: null, valleys: [5, 10, 15, 20]}
  quick: {seeds: 2, tuning_seeds: 1, starts: 1, budget: 400, problems: [sphere, ibeam, gear_train], valleys: [2]}
