from pathlib import Path

import pytest

CODE = Path(__file__).with_name("code")


@pytest.fixture(scope="module")
def users_ray(private_environment):
    """A Ray as a user starts it, but on loopback. The scratch home keeps it from asking for cloud metadata."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        patch.setenv("PYTHONPATH", str(CODE), prepend=":")
        patch.syspath_prepend(CODE)
        # Or each supervisor would preload every library that some other test has imported.
        patch.setattr("tunekit.entry.preload.for_this_process", lambda: ["ray.tune"])
        import ray

        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        ray.init(address="local", num_cpus=4, include_dashboard=False, log_to_driver=False)
        yield ray
        ray.shutdown()
