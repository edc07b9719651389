from appliance.front.text.generation_config import read_generation

__all__ = ["read_generation"]
