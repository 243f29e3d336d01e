"""`xrun chat`: the conversation, its terminal and its session file."""
