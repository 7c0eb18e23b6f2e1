from tests.support.scripted_server import script, script_server

__all__ = ["script", "script_server"]
