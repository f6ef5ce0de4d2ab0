"""The demo: real SDK calls against a scripted model, with no key and no network."""
