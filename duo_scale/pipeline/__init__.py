"""From a recipe to the tasks that remain."""
