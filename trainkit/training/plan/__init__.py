"""What `check` and `preview` show of a run, without starting it."""
