_target_: nnopt.app.loading.from_python
path: null
