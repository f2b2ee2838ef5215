"""Trade-off fronts. `method` has the rule, `spacing` says where points go, and `sharing` solves for them."""
