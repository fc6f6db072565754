"""From files and hub sets to tokenised prompts."""
