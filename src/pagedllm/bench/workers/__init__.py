"""Scripts that run in a process of their own. Each reads a job from one JSON file, and writes its result to another."""
