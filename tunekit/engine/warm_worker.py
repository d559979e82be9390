"""What each worker of a private Ray imports as it starts, so that it is ready to be a supervisor."""

import gc
from importlib import import_module

gc.disable()
import_module("tunekit.engine.actor")
gc.freeze()
gc.enable()
