"""What an op would give, and whether eager takes the call, found without computing it."""
