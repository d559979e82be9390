"""What is known of a search: its events, the records that they fold into, the ranking, and what retention keeps.

Nothing here reads or writes a file, or knows the time.
"""
