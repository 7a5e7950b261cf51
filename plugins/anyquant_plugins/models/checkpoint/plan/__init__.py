"""Jobs, and the plans that decide from a source's headers how each tensor will be stored."""
