"""Models and runners that span several processes."""
