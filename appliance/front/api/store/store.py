from appliance.front.api.store.response_store import KEEP_SECONDS, ResponseStore, check_settings

__all__ = ["KEEP_SECONDS", "ResponseStore", "check_settings"]
