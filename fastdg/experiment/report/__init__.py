"""`report.html`: one page for a run, a search or a comparison, with no script and nothing to fetch."""
