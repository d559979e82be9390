"""The stored code, and the working folder in which each trial runs.

The rule: a trial sees real files that read like the project's, and nothing that it does by a relative path reaches
the project or another trial. No hook takes part in this, so it holds for every language and library.

While an attempt runs, it has a *sandbox*: a folder that stands for `/`, with the project at its absolute path below
it. The project gets there in one of two ways (`way.py`): as a copy, or as an overlay mount that only the attempt's
processes see. When the attempt ends, the sandbox is taken away, and what the trial has made and deleted is kept
(`workdir.py`). The next attempt's sandbox is built from the project and from that.

Begin with `sandbox.py`, which opens and closes a sandbox with the help of the other modules.
"""
