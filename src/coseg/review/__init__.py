"""Interactive correction of a finished run, with a detector that is refitted to the accepted images."""
