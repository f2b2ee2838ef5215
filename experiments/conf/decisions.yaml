defaults: [common, _self_]

name: decisions
parts: [fronts, parts]
sizes:
  full: {problems: null, points: 100, evaluations: 25000, seeds: 5, cases: 200, truss_seeds: 25, truss_budget: null}
  quick: {problems: [ibeam, ZDT3], points: 8, evaluations: 400, seeds: 1, cases: 3, truss_seeds: 1, truss_budget: 500}
