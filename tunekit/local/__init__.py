"""Run one trial on this machine without a search: `tunekit check` and `tunekit rerun`."""
