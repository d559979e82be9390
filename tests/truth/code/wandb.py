"""A stand-in for W&B, whose own import would take most of a case's time. tests/starting has the real one."""

run = None


class Run:
    def log(self, data, step=None):
        self.last = data


def init():
    global run
    run = Run()
    return run
