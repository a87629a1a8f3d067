"""Where machines come from. A back end is imported when it is first used."""
