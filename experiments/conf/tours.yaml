defaults: [common, _self_]

name: tours
data: null # a folder with TSPLIB and knapsack files, at any depth
sizes:
  full: {seeds: 3, seconds: 10}
  quick: {seeds: 1, seconds: 0.2}
