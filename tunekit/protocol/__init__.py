"""The messages among an attempt, its supervisor and the driver, and the plan that the driver gives a supervisor."""
