"""What `--numbers` records: summaries of each stage of some steps, for comparing two runs."""
