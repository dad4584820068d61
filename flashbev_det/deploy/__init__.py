"""Running a trained model fast, or without this project."""
