"""What each verb does. Its `main` gets the verb's typed settings and its output folder from `cli`."""
