"""Turn an experiment into the plan that the driver and the supervisors are given."""
