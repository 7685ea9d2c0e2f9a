"""Programs for developers that measure nothing."""
