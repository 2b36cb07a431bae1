"""The public `Engine` and `AsyncEngine`, and the loop that joins the scheduler to the runner."""
