"""OpenAI's protocol over one model: HTTP on an event loop, and a scheduler that runs the batch on a thread."""
