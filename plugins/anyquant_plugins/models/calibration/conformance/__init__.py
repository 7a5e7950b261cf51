"""The conformance checks for methods that need a model, which run on small ones of their own."""
