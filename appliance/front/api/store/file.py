from appliance.front.api.store.database import check_file, check_header, store_files

__all__ = ["check_file", "check_header", "store_files"]
