"""What each command does with a plan. The CLI, the Python API and pytest all call these."""
