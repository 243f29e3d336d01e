"""What the families' vision towers share."""
