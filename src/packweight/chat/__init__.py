"""From messages to a model's tokens, and from its tokens to a reply. The command line and the server share it."""
