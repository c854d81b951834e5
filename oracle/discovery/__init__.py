"""Finding the programs and launches in a user's files and folders."""
