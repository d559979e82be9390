"""Start the workers of `ray.workers.launch`, keep them going while there is work, and end them with the search."""
