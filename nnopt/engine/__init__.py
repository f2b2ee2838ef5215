"""What every method shares: `Search`, the driver, the test of optimality, and `Result`."""
