"""What text reveals about a language model's layers: the moments of their inputs, and how much their errors cost."""
