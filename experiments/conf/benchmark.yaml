defaults: [common, _self_]

name: benchmark
grids: null  # a folder of PGLib-OPF case files
parts: [first_calls, grids, races, small, predictors]
sizes:
  full: {instances: 10000, large: 1000, singles: 25, peer_seconds: 10, horizons: [20, 200, 2000], installation: true, dc3_rows: 833, training: {}, repeats: 5, seeds: 9, problems: 6, runs: 1000, evaluations: 10000, stories: 56, variables: 1000, crossover: [1, 4, 16, 64]}
  quick: {instances: 40, large: 0, singles: 1, peer_seconds: 0, horizons: [], installation: false, dc3_rows: 4, training: {steps: 200, labels: 100}, repeats: 1, seeds: 1, problems: 1, runs: 4, evaluations: 300, stories: 2, variables: 10, crossover: [2]}
