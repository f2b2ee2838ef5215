"""The command line, with its tables, logs and plots."""
