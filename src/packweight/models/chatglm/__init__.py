"""ChatGLM2, ChatGLM3 and GLM-4 on transformers' `glm`. The code that their folders carry is never run."""
