defaults: [common, _self_]

name: simulators
parts: [coco, design, tables, training, workers, many_calls]
sizes:
  full:
    seeds: 25
    budget: 2000
    training: 200000
    steps: null
    rows: 500
    problems: null
    families: null
    coco:
      instance: 2  # the method was tuned on the first
      dimensions: [5, 10]
      stride: 4
      bbob: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22, 23, 24]
      constrained: [1, 7, 13, 20, 26, 32, 37, 43, 49]  # each of its nine objectives, under 1 or 3 limits
      solvers: null
      processes: 2
    tables: {cases: 100, budget: 400}
    frugal: {families: 4, calls: 1500, steps: null, cases: 60}
    rounds: {seeds: 5, budget: 400}
  quick:
    seeds: 1
    budget: 60
    training: 500
    steps: 100
    rows: 2
    problems: [ibeam]
    families: [suspension]
    coco: {instance: 2, dimensions: [2], stride: 3, bbob: [1], constrained: [1], solvers: [nnopt, COBYQA, lq-CMA-ES], processes: 1}
    tables: {cases: 1, budget: 60}
    frugal: {families: 1, calls: 150, steps: 50, cases: 1}
    rounds: {seeds: 1, budget: 60}
