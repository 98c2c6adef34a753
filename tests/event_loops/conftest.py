from tests.drivers.fixtures import relay, rig, shared_database  # noqa: F401
