"""A session, which is the life of one run, and the bench that runs and judges each of its trials."""
