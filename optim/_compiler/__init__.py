"""From a rule, written for one row, to a piece of a kernel."""
