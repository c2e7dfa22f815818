"""Selection of regions: their budgets, their places in the world, and their selectors."""
