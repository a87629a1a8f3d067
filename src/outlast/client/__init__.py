"""All that runs in the user's process."""
