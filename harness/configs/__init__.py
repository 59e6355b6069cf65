"""From YAML text to the validated settings of each run: `files`, then `document`, `sweep`, `validation` and `run`."""
