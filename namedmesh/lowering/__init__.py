"""From a named graph and a layout to one per-processor program."""
