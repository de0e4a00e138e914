"""Reading what users have, and writing so that nothing is lost."""
