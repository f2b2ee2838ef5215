defaults: [common, _self_]

name: fields
sizes:
  full: {families: 6, cases: 200}
  quick: {families: 2, cases: 2}
