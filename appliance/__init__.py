"""One language model on one device behind the OpenAI API."""
