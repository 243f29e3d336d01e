"""The command line: a file for each command, and the parts that they share."""
