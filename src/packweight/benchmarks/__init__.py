"""Speed measurements and self-checks. llama.cpp's side runs in a child process that never imports torch."""
