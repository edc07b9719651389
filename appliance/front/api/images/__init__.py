"""Takes a request's images from its body to the engine, without decoding them in the front."""
