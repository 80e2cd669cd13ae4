"""From the user's layers to programs: trace, lower, schedule, install."""
