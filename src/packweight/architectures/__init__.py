"""One record for each model family: its config keys, its tensor names and what differs between files and models."""
