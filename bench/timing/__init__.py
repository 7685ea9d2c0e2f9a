"""How an op is timed: its rows, their measurement, and the trial of other tiles."""
