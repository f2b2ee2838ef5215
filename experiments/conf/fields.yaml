defaults: [common, _self_]

name: fields
sizes:
  full: {families: 5, cases: 200}
  quick: {families: 2, cases: 2}
