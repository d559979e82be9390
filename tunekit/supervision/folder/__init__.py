"""A supervisor's part in the working folder: open it for each attempt, and look after what earlier ones left."""
