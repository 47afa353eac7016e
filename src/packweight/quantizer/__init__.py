"""Work on whole models: recipes, conversion and evaluation."""
