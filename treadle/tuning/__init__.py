"""The tuner: expanding a sweep into candidates, trying each in a worker, and saving the winners as routes."""
