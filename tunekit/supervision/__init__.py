"""Launch, watch and kill one trial. Works without Ray."""
