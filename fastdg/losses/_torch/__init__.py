"""The losses in PyTorch, a strip of their pairs at a time, for any device and for float64."""
