"""Reading text, JSON, tables and images; atomic files, the disk cache and child processes."""
