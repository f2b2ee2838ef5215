defaults: [common, _self_]

name: cec2006
sizes:
  full: {seeds: 5, problems: null}
  quick: {seeds: 1, problems: [6, 11]}
