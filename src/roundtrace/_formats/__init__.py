"""One module for each wire format. A format translates; it knows nothing of spans or `await`."""
