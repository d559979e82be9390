"""This code also runs inside programs that know nothing of tunekit, so it needs only Python 3.8, and not tunekit."""
