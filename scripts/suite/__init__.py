"""The accuracy suite: eight small tasks and the tuned baselines they are judged against."""
