"""Pipeline parallelism: stages, the 1F1B schedule, and the loop that runs it."""
