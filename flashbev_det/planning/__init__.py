"""`experiment=auto`: a survey of the dataset, the rules that choose from it, and the recipe that results."""
