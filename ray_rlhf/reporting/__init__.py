"""What a run leaves in its folder and shows in the terminal."""
