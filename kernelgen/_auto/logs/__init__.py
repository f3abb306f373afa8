"""What builds need of tuning: tasks, logs, and the schedule that a log holds for a task."""
