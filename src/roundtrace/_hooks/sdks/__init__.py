"""Where each provider SDK is intercepted, one module for each."""
