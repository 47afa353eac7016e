"""One record for each vision tower that llama.cpp's mmproj files hold."""
