"""One module for each command. Each has a `COMMAND`, and imports torch only inside the function that runs."""
