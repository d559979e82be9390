"""Code that also runs inside programs that have never heard of tunekit: in any Python from 3.8 on, and without it."""
