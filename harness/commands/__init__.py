"""What each command does, without argument parsing or printing, and the modules that commands share."""
