"""The operations that forest builders are composed of. Each charges its own CPU cost, and runs on both back ends."""
