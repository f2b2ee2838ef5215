defaults: [common, _self_]

name: optima
sizes:
  full: {seeds: 25, problems: null}
  quick: {seeds: 2, problems: [spring]}
