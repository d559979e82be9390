"""Work out what a search's results show, in numbers and in sentences. Every view takes its statements from here."""
