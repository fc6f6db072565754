"""What each command does, in a file of its own. These load torch only once input is checked."""
