"""Plain data, options, errors and the error catcher, which every other folder uses."""
