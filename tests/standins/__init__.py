"""Stand-ins for a GPU, so that a machine without one can test the code that is meant for one."""
