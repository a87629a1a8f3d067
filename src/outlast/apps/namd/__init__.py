"""NAMD, with its configuration wrapped in Tcl that skips what has been done."""
