"""Machines that are reached by the system's OpenSSH, and share nothing with the controller."""
